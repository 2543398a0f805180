cmake_minimum_required(VERSION 3.24)
project(softmax_example LANGUAGES CXX)

find_package(warpsmith 0.1 REQUIRED)
find_package(CUDAToolkit REQUIRED) # for the example's own allocations

add_executable(softmax softmax.cpp)
target_link_libraries(softmax PRIVATE warpsmith::kernels CUDA::cudart_static)

enable_testing()
add_test(NAME softmax COMMAND softmax)
set_tests_properties(softmax PROPERTIES SKIP_RETURN_CODE 3)
