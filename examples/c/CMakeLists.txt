add_executable(digits digits.c)
target_link_libraries(digits PRIVATE instep m)
