taut_part(gpu blas.cpp device.cpp queue.cu resources.cpp)
target_link_libraries(taut_gpu PUBLIC taut::core PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
set_property(SOURCE blas.cpp PROPERTY COMPILE_DEFINITIONS TAUT_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
