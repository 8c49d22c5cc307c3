//! Safe wrappers over raw memory and Linux.
#![allow(unsafe_code)]

#[cfg(test)]
pub(crate) mod arena;
pub(crate) mod buffer;
pub(crate) mod cross_memory;
pub(crate) mod cuda;
pub(crate) mod device_buffer;
pub(crate) mod exit;
pub(crate) mod gate;
mod icmp;
pub(crate) mod interface_watch;
pub(crate) mod interfaces;
pub(crate) mod latest;
pub(crate) mod liveness_page;
pub(crate) mod local_socket;
pub(crate) mod lock;
pub(crate) mod mappings;
pub(crate) mod pages;
pub(crate) mod process;
pub(crate) mod segment;
pub(crate) mod signal;
pub(crate) mod span;
pub(crate) mod staging;
pub(crate) mod sync;
pub(crate) mod tcp;
mod thread_id;
pub(crate) mod udp;
pub(crate) mod userfaultfd;
pub(crate) mod users;
pub(crate) mod verbs;

/// Locks a mutex and ignores poison. It is only for a mutex whose value is whole after any panic.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
