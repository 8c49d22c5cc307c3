//! Running MPI jobs, and proving that their bytes went through rsfab.

pub mod checker;
pub mod failed_start;
mod layout;
mod mpis;
mod recipes;
mod traffic;

pub use layout::Layout;
pub use mpis::Mpi;
pub use recipes::Recipe;
pub use traffic::{Traffic, judged, number_in};
