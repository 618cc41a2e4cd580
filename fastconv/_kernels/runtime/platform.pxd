# The shims of platform.h.

from libc.stdint cimport uint64_t

cdef extern from "runtime/platform.h" nogil:
    enum:
        FC_OPENMP
    int omp_threads "fc_max_threads"()
    void fc_stop_idle_threads()
    Py_ssize_t fetch_add "fc_fetch_add"(Py_ssize_t* counter, Py_ssize_t amount)
    bint swap_if "fc_swap_if"(Py_ssize_t* counter, Py_ssize_t expected, Py_ssize_t value)
    Py_ssize_t load_acquire "fc_load_acquire"(Py_ssize_t* counter)
    void store_release "fc_store_release"(Py_ssize_t* counter, Py_ssize_t value)
    void spin_pause "fc_spin_pause"()
    uint64_t enter_fp_mode "fc_enter_fp_mode"(bint flush)
    void restore_fp_mode "fc_restore_fp_mode"(uint64_t mode)
    bint product_overflows "__builtin_mul_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* product)
    bint sum_overflows "__builtin_add_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* total)

cdef extern from "<unistd.h>" nogil:
    int usleep(unsigned microseconds)

cdef enum:
    # Yielding instead would hand a whole time slice to any other process that wants the CPU.
    SPINS_BEFORE_SLEEPING = 4096
