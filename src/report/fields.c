#include "report/fields.h"

#include <stdlib.h>

json_t *printable_json(const char *string) {
    text safe = {0};
    text_add_printable(&safe, string);
    json_t *value = json_string(text_string(&safe));
    text_free(&safe);
    return value;
}

json_t *ranks_json(const int *ranks, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(array, json_integer(ranks[i]));
    return array;
}

void text_add_json_ranks(text *out, const json_t *ranks) {
    size_t count = json_array_size(ranks);
    int *numbers = calloc(count + 1, sizeof *numbers);
    for (size_t i = 0; numbers && i < count; i++)
        numbers[i] = (int)json_integer_value(json_array_get(ranks, i));
    text_add_ranks(out, numbers, numbers ? count : 0);
    free(numbers);
}

const json_t *user_frame(const json_t *stack) {
    for (size_t i = 0; i < json_array_size(stack); i++)
        if (get_flag(json_array_get(stack, i), "user"))
            return json_array_get(stack, i);
    return json_array_get(stack, 0);
}
