//! Gives freed memory back to the system.
//!
//! A return of megabytes unpacks to many times its size, in small pieces. The C library would keep
//! those for the thread that freed them, so each worker would stay at the size of its worst moment.

#![expect(unsafe_code, reason = "`malloc_trim` has no safe wrapper")]

/// A request of this size is worth the time that trimming takes.
pub(crate) const LARGE_REQUEST: usize = 1 << 20;

pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this takes no pointer, is safe in any thread, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
