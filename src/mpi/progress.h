/*
 * MPI may call a send complete while part of it still waits for the sender's next MPI call. If the
 * sender then waits in shared memory, or in the program's own code, its receiver waits for ever.
 */
#ifndef MPI_PROGRESS_H
#define MPI_PROGRESS_H

#include <instep/status.h>

/* Polls MPI from one thread, now and then, until MPI_Finalize. Further calls add nothing. */
instep_status keep_mpi_moving(void);

#endif
