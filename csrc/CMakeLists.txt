# The kernel library. It knows nothing of PyTorch; setup.py and C++ users both build it from here.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES OFF) # per file, in cmake/architectures.cmake
project(warpsmith VERSION 0.1.0 LANGUAGES CXX CUDA)

set(WARPSMITH_ARCHITECTURES "7.5;8.0;9.0a+PTX" CACHE STRING
    "Compute capabilities to build for, as in TORCH_CUDA_ARCH_LIST")
option(WARPSMITH_UNITY_BUILD "Compile each family's kernels as one file: faster on few cores" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
include(cmake/architectures.cmake)
include(cmake/unity.cmake)
# This nvcc's own runtime, ahead of another toolkit's in a system folder.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit 12.8 REQUIRED)
find_package(Threads REQUIRED)

# A new file joins the build by being there. Those named *_sm90a.cu are for Hopper alone.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS core/*.cpp kernels/*.cpp)
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS kernels/*.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS kernels/*_sm90a.cu)
list(REMOVE_ITEM portable_sources ${hopper_sources})
if(WARPSMITH_UNITY_BUILD)
  warpsmith_join_by_folder(portable_sources)
  warpsmith_join_by_folder(hopper_sources)
endif()

warpsmith_gencode_flags("${WARPSMITH_ARCHITECTURES}" portable_flags hopper_flags)
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${portable_flags}")
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS "${hopper_flags}")
set(has_hopper 1)
if(NOT hopper_flags)
  set(has_hopper 0)
  set(hopper_sources "")
endif()

# The longest compiles come first, so that no core idles at the end.
add_library(warpsmith_kernels SHARED ${portable_sources} ${hopper_sources} ${host_sources})
add_library(warpsmith::kernels ALIAS warpsmith_kernels)
# The CUDA runtime is linked in and hidden, so the library loads beside any other, with no driver.
set_target_properties(warpsmith_kernels PROPERTIES EXPORT_NAME kernels CUDA_RUNTIME_LIBRARY None)
target_link_libraries(warpsmith_kernels PRIVATE CUDA::cudart_static Threads::Threads)
set_target_properties(warpsmith_kernels PROPERTIES DEFINE_SYMBOL WS_BUILDING_LIBRARY
                      CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
if(NOT WIN32)
  target_link_options(warpsmith_kernels PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined
                      LINKER:-Bsymbolic-functions)
endif()
target_compile_features(warpsmith_kernels PUBLIC cxx_std_17 PRIVATE cuda_std_17)
target_include_directories(warpsmith_kernels PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
list(JOIN WARPSMITH_ARCHITECTURES " " architecture_names)
set_source_files_properties(${host_sources} PROPERTIES COMPILE_DEFINITIONS
  "WS_ARCHITECTURES=\"${architecture_names}\";WS_HOPPER_KERNELS=${has_hopper}")
target_compile_options(warpsmith_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo -Xfatbin=-compress-all>)
if(MSVC)
  # The sources are UTF-8, and the inline assembly's macros need the standard preprocessor.
  target_compile_options(warpsmith_kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:/utf-8 /permissive- /W3>
    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/utf-8 -Xcompiler=/Zc:preprocessor>)
else()
  # nvcc's -O is for the host code, which in a .cu file only chooses a kernel and launches it.
  string(REPLACE "-O3" "-O1" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  target_compile_options(warpsmith_kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition>)
endif()

include(cmake/install.cmake)
