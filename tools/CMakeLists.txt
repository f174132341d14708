add_executable(opwright-bench main.c)
target_link_libraries(opwright-bench PRIVATE opwright_bench)
install(TARGETS opwright-bench)
