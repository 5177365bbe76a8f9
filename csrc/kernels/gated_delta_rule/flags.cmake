# At ptxas's default level of 5, this file's chunk_gradients spills a third more on 8.0. The code for 9.0 is the same.
set_source_files_properties(gated_delta_rule/sm80/keys_192.cu PROPERTIES COMPILE_OPTIONS -Xptxas=-regUsageLevel=4)
