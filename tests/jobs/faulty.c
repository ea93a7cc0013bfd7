/* Three ranks of a C program, of which rank 2 goes wrong in the way that the argument names. */
#include <instep/collective.h>

#include <string.h>
#include <unistd.h>

int main(int count, char **arguments) {
    instep_group *world = NULL, *other = NULL;
    float value = 1;
    if (count != 2 || instep_init(&world) || instep_group_new(world, (int[]){0, 1, 2}, 3, &other))
        return 1;
    if (instep_group_rank(world) != 2)
        return instep_all_reduce(world, &value, &value, 1, INSTEP_FLOAT32, INSTEP_SUM);
    if (strcmp(arguments[1], "stall") == 0)
        for (;;)
            pause();
    return instep_barrier(strcmp(arguments[1], "mismatch") == 0 ? world : other);
}
