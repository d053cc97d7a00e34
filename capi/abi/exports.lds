/* libtandem.so exports the C ABI alone, so that its Abseil and Highway clash with no other copy. */
{
  global: tandem_*;
  local: *;
};
