find_package(Threads REQUIRED)

taut_part(core cgroup.cpp convert.cpp dtype.cpp file.cpp gemm.cpp gemm_panels.cpp host.cpp isa.cpp thread_pool.cpp)
target_link_libraries(taut_core PUBLIC Threads::Threads)
