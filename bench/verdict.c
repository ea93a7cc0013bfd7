/* Prints "ranks seconds megabytes lines" for the verdict and report of a generated stall. */
#include "report/report.h"
#include "sample_job.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

int main(int count, char **arguments) {
    pool memory = {0};
    snapshot job =
        sample_job(&memory, count > 1 ? (int)strtol(arguments[1], NULL, 10) : 100000, SAMPLE_STALL);
    finding found;
    text shown = {0}, page = {0};
    double start = now_seconds();
    json_t *report = judge(&job, &found) == INSTEP_OK ? report_build(&job, &found, 0) : NULL;
    report_render_text(&shown, report, (text_style){0});
    report_render_html(&page, report);
    free(json_dumps(report, JSON_COMPACT));
    double seconds = now_seconds() - start;
    struct rusage used;
    getrusage(RUSAGE_SELF, &used);
    int lines = 0;
    for (size_t i = 0; i < shown.length; i++)
        lines += shown.bytes[i] == '\n';
    printf("%d %.4f %.0f %d\n", job.size, seconds, (double)used.ru_maxrss / 1024, lines);
    return found.suspect_count != 1 || found.suspects[0] != SAMPLE_CULPRIT;
}
