//! Running MPI jobs, and proving that their bytes went through rsfab.

pub mod checker;
mod layout;
mod mpis;
mod traffic;

pub use layout::Layout;
pub use mpis::Mpi;
pub use traffic::{Traffic, judged};
