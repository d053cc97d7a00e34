// Sums a number over all ranks, through Tandem's C ABI.

#include <stdio.h>
#include <tandem/tandem.h>

int main(void) {
  tandem_group* group = NULL;
  tandem_error* error = tandem_group_create(NULL, &group);
  if (error == NULL) {
    int32_t sum = tandem_group_rank(group) + 1;
    error = tandem_all_reduce(group, &sum, 1, TANDEM_INT32, TANDEM_SUM, NULL);
    if (error == NULL) printf("the sum is %d\n", (int)sum);
  }
  const int status = error == NULL ? 0 : 1;
  if (error != NULL) fprintf(stderr, "%s\n", tandem_error_message(error));
  tandem_error_free(error);
  tandem_group_release(group);
  return status;
}
