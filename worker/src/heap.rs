//! Keeps the C library from holding on to freed memory.
//!
//! Left to itself, it would keep each thread's heap at the size of that thread's worst moment.

#![expect(unsafe_code, reason = "`mallopt` and `malloc_trim` have no safe wrappers")]

/// A request of this size is worth the time that trimming takes.
pub(crate) const LARGE_REQUEST: usize = 1 << 20;

/// Has every block of a megabyte or more go back to the system when it is freed. Smaller ones are
/// reused, because a pillar or a usual return would spend more time on page faults than on its
/// work.
pub fn tune_heap() {
    #[cfg(target_env = "gnu")]
    for (option, bytes) in
        [(nix::libc::M_MMAP_THRESHOLD, 1 << 20), (nix::libc::M_TRIM_THRESHOLD, 2 << 20)]
    {
        // SAFETY: this takes no pointer, and changes only how later requests for memory are met.
        unsafe { nix::libc::mallopt(option, bytes) };
    }
}

/// Frees what is left of a large event or pillar, which unpacks into many small pieces.
pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes no pointer, is safe in any thread, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
