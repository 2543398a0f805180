# What find_package(warpsmith) needs: the library, its headers and a package file.
include(CMakePackageConfigHelpers)

install(TARGETS warpsmith_kernels EXPORT warpsmith LIBRARY DESTINATION lib ARCHIVE DESTINATION lib
        RUNTIME DESTINATION bin)
install(EXPORT warpsmith NAMESPACE warpsmith:: FILE warpsmithConfig.cmake
        DESTINATION lib/cmake/warpsmith)
write_basic_package_version_file(warpsmithConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/warpsmithConfigVersion.cmake" DESTINATION lib/cmake/warpsmith)

# Installed headers find each other under warpsmith/, so that a user's own core/ cannot shadow them.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
     core/*.h device/*.cuh kernels/*.h)
list(FILTER headers EXCLUDE REGEX "(launchers|situation|walks|wgmma_shapes|operands)\\.h$")
foreach(header IN LISTS headers)
  file(READ "${PROJECT_SOURCE_DIR}/${header}" text)
  string(REGEX REPLACE "#include \"(core|device|kernels)/" "#include \"warpsmith/\\1/" text "${text}")
  set(rewritten "${PROJECT_BINARY_DIR}/include/warpsmith/${header}")
  file(WRITE "${rewritten}" "${text}")
  get_filename_component(folder "${header}" DIRECTORY)
  install(FILES "${rewritten}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/warpsmith/${folder}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${header}")
endforeach()
