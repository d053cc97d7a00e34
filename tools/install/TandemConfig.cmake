# The file that find_package(Tandem) reads. It defines these targets, which are also its components:
#
#   Tandem::c          the C ABI, which needs no other library
#   Tandem::allocator  the C++ API of the caching allocator, and of the core types
#   Tandem::c10d       the above, with process groups, stores and RPC
#   Tandem::autograd   the above, with autograd: local, data-parallel and distributed
#
# The C++ API is a static library. It needs the system's Abseil and the other libraries that Tandem
# was built with. Every path follows from this file's own, so the prefix may be moved.

get_filename_component(_tandem_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
include("${CMAKE_CURRENT_LIST_DIR}/TandemLinkFlags.cmake")

if(NOT TARGET Tandem::c)
  add_library(Tandem::c SHARED IMPORTED)
  set_target_properties(Tandem::c PROPERTIES
    IMPORTED_LOCATION "${_tandem_prefix}/lib/libtandem.so.1"
    IMPORTED_SONAME libtandem.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_tandem_prefix}/include")

  # The three parts share one archive, of which a program takes only what it uses.
  foreach(_tandem_part allocator c10d autograd)
    add_library(Tandem::${_tandem_part} INTERFACE IMPORTED)
    set_target_properties(Tandem::${_tandem_part} PROPERTIES
      INTERFACE_COMPILE_FEATURES cxx_std_20
      INTERFACE_INCLUDE_DIRECTORIES "${_tandem_prefix}/include"
      INTERFACE_LINK_LIBRARIES "${_tandem_prefix}/lib/libtandem_cxx.a;${_tandem_${_tandem_part}_flags}")
  endforeach()
endif()

foreach(_tandem_part IN LISTS Tandem_FIND_COMPONENTS)
  if(TARGET Tandem::${_tandem_part})
    set(Tandem_${_tandem_part}_FOUND TRUE)
  elseif(Tandem_FIND_REQUIRED_${_tandem_part})
    set(Tandem_FOUND FALSE)
    set(Tandem_NOT_FOUND_MESSAGE
      "Tandem has no component \"${_tandem_part}\". The choices are c, allocator, c10d and autograd.")
  endif()
endforeach()
