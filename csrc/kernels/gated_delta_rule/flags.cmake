# At ptxas's default level of 5, chunk_gradients in keys_192.cu spills a third more on 8.0. Its code for 9.0 is the same
# at both levels.
set_source_files_properties(gated_delta_rule/sm80/keys_192.cu PROPERTIES COMPILE_OPTIONS -Xptxas=-regUsageLevel=4)
