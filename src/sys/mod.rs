//! Safe wrappers over raw memory and Linux.
#![allow(unsafe_code)]

pub mod buffer;
pub mod exit;
mod icmp;
pub mod interfaces;
pub mod liveness_page;
pub mod local_socket;
pub mod lock;
pub mod process;
pub mod segment;
pub mod signal;
pub mod span;
pub mod sync;
pub mod udp;
pub mod users;
pub mod verbs;

/// Locks a mutex and ignores poison. It is only for a mutex whose value is whole after any panic.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
