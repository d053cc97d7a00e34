# A consumer of each installed C++ target. tests/install/run copies its sources beside it.
cmake_minimum_required(VERSION 3.16)
project(consumer CXX)
find_package(Tandem 0.1 REQUIRED COMPONENTS c allocator c10d autograd)

add_executable(allocator allocator.cc)
target_link_libraries(allocator Tandem::allocator)
add_executable(data_parallel data_parallel.cc all_headers.cc)
target_link_libraries(data_parallel Tandem::autograd)
add_executable(two_abseils two_abseils.cc)
target_link_libraries(two_abseils Tandem::c Tandem::c10d)
