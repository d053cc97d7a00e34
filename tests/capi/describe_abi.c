// Prints the layout of each struct in tandem.h, for abi_test.sh. Compiling it
// also shows that the header is C99.

#include <stddef.h>
#include <stdio.h>
#include <tandem/tandem.h>

#define STRUCT(type) printf("struct %s has %zu bytes\n", #type, sizeof(type));
#define FIELD(type, field)                                    \
  printf("field %s.%s has %zu bytes at %zu\n", #type, #field, \
         sizeof(((type*)NULL)->field), offsetof(type, field));
#define CONSTANT(name) printf("constant %s is %d\n", #name, name);

int main(void) {
// The script writes one of the macros above for each declaration in the header.
#include "declarations.inc"
  return 0;
}
