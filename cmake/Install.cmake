include(CMakePackageConfigHelpers)

install(TARGETS instep EXPORT instep)
install(DIRECTORY include/instep TYPE INCLUDE PATTERN mpi.h EXCLUDE)
if(INSTEP_MPI)
  install(FILES include/instep/mpi.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/instep)
endif()
install(EXPORT instep FILE instepConfig.cmake NAMESPACE instep:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/instep)
write_basic_package_version_file(instepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/instepConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/instep)

# Relative to the file itself, so that `cmake --install --prefix` gives a right one.
file(RELATIVE_PATH way_up /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/instep.pc.in instep.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/instep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(INSTEP_COMMAND)
  install_command(${CMAKE_INSTALL_BINDIR} ${CMAKE_INSTALL_DATADIR})
endif()
