"""The places that OpenMP binds its threads to, under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY."""

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #else
    #define omp_get_num_places() 0
    #define omp_get_place_num_procs(place) 0
    #define omp_get_place_proc_ids(place, ids) ((void)(ids))
    #define omp_get_place_num() (-1)
    #endif
    """
    int omp_get_num_places()
    int omp_get_place_num_procs(int place)
    void omp_get_place_proc_ids(int place, int* ids)
    int omp_get_place_num()


cdef frozenset cpus_of(int place):
    cdef int i, count = omp_get_place_num_procs(place)
    memory = bytearray(count * sizeof(int))
    cdef int* ids = <int*><char*>memory
    omp_get_place_proc_ids(place, ids)
    return frozenset([ids[i] for i in range(count)])


def take_place():
    """Let OpenMP bind the calling thread now. It does so once, and else at the thread's first parallel region."""
    omp_get_place_num()


#: The CPUs of each place; none if threads are not bound.
PLACES = tuple([cpus_of(place) for place in range(omp_get_num_places())])
