# Tests of the library's host code. They need no GPU.
cmake_minimum_required(VERSION 3.24)
project(warpsmith_tests LANGUAGES CXX)

find_package(warpsmith REQUIRED)
include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(host_tests ${sources})
target_include_directories(host_tests PRIVATE ../../csrc)
target_link_libraries(host_tests PRIVATE warpsmith::kernels GTest::gtest_main)

enable_testing()
add_test(NAME host_tests COMMAND host_tests)
