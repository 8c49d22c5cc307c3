//! Calls that some MPIs are known to get wrong, made through a loaded `libmpi` by each of two ranks on one host.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use libloading::os::unix::Library;

use super::load;

pub(crate) const RANKS: c_int = 2;

/// Calls an MPI function, given each argument's C type, and returns from the caller unless it succeeds.
macro_rules! call {
    ($mpi:expr, $name:literal $(, $argument:expr => $type:ty)*) => {{
        let function = $mpi.library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name.as_bytes())?;
        let code = function($($argument),*);
        ensure!(code == 0, "{} failed with error code {code}", $name);
    }};
}

/// Returns a sentence for each wrong result. Both ranks do the same, so either's answer stands for both.
pub(crate) fn wrong_results(file: &Path) -> Result<Vec<String>> {
    let library = load(file)?;
    // SAFETY: only the symbol's address is taken.
    let address =
        |name: &str| unsafe { library.get::<*mut c_void>(name.as_bytes()).map(|symbol| *symbol as usize) };
    match address("ompi_mpi_comm_world") {
        // Open MPI's handles are addresses.
        Ok(world) => Mpi {
            library,
            world,
            int: address("ompi_mpi_int")?,
            no_info: address("ompi_mpi_info_null")?,
            errors_return: address("ompi_mpi_errors_return")?,
            shared_type: 0,
        }
        .try_all(),
        // MPICH's ABI, which Intel MPI and MVAPICH share, has fixed numbers.
        Err(_) => Mpi::<c_int> {
            library,
            world: 0x4400_0000,
            int: 0x4c00_0405,
            no_info: 0x1c00_0000,
            errors_return: 0x5400_0001,
            shared_type: 1,
        }
        .try_all(),
    }
}

/// A loaded MPI. `Handle` is the type of every handle in its ABI, and the other fields are constants of its `mpi.h`.
struct Mpi<Handle> {
    library: &'static Library,
    world: Handle,
    int: Handle,
    no_info: Handle,
    errors_return: Handle,
    shared_type: c_int,
}

/// Room for an `MPI_Status`, with some to spare in either ABI.
type Status = [u64; 8];

impl<Handle: Copy + Default> Mpi<Handle> {
    fn try_all(&self) -> Result<Vec<String>> {
        // SAFETY: the types are the standard's, which allows null arguments to `MPI_Init`.
        unsafe {
            call!(self, "MPI_Init", null_mut() => *mut c_int, null_mut() => *mut c_void);
            call!(self, "MPI_Comm_set_errhandler", self.world => Handle, self.errors_return => Handle);
        }
        let (rank, size) = self.rank_and_size(self.world)?;
        ensure!(size == RANKS, "its launcher started {size} rank instead of {RANKS}");
        let host = self.split_by_host()?;
        let outcomes = [
            self.matched_receive(rank),
            self.alltoallw(rank),
            self.sees_both(host),
            self.shared_window(host),
        ];
        // SAFETY: it takes no arguments.
        unsafe { call!(self, "MPI_Finalize") };
        Ok(outcomes.into_iter().filter_map(|outcome| Some(outcome.err()?.to_string())).collect())
    }

    /// Returns this process's rank in a communicator, and the communicator's size.
    fn rank_and_size(&self, communicator: Handle) -> Result<(c_int, c_int)> {
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: the types are the standard's.
        unsafe {
            call!(self, "MPI_Comm_rank", communicator => Handle, &mut rank => *mut c_int);
            call!(self, "MPI_Comm_size", communicator => Handle, &mut size => *mut c_int);
        }
        Ok((rank, size))
    }

    /// Makes a datatype with one int at each of `places`.
    fn ints_at(&self, places: [c_int; 2]) -> Result<Handle> {
        let mut made = Handle::default();
        // SAFETY: the types are the standard's, and the count is that of `places`.
        unsafe {
            call!(self, "MPI_Type_create_indexed_block", 2 => c_int, 1 => c_int, places.as_ptr() => *const c_int,
                self.int => Handle, &mut made => *mut Handle);
            call!(self, "MPI_Type_commit", &mut made => *mut Handle);
        }
        Ok(made)
    }

    fn matched_receive(&self, rank: c_int) -> Result<()> {
        static SENT: [c_int; 2] = [1, 2];
        let other = 1 - rank;
        let strided = self.ints_at([0, 4])?;
        let mut got = [0; 5];
        let mut status = Status::default();
        let mut request = Handle::default();
        let mut message = Handle::default();
        // SAFETY: the types are the standard's. `SENT` outlives the send, and `strided` ends within `got`.
        unsafe {
            call!(self, "MPI_Isend", SENT.as_ptr() => *const c_int, 2 => c_int, self.int => Handle, other => c_int,
                0 => c_int, self.world => Handle, &mut request => *mut Handle);
            call!(self, "MPI_Mprobe", other => c_int, 0 => c_int, self.world => Handle, &mut message => *mut Handle,
                &mut status => *mut Status);
            call!(self, "MPI_Mrecv", got.as_mut_ptr() => *mut c_int, 1 => c_int, strided => Handle,
                &mut message => *mut Handle, &mut status => *mut Status);
            call!(self, "MPI_Wait", &mut request => *mut Handle, &mut status => *mut Status);
        }
        expect("MPI_Mrecv into a strided type", &got, &[1, 0, 0, 0, 2])
    }

    /// Calls `MPI_Alltoallw` with send types that are contiguous, but start at an offset.
    fn alltoallw(&self, rank: c_int) -> Result<()> {
        let sent = [0, 1, 2, 3, 4].map(|index| 10 * rank + index);
        let send_types = [self.ints_at([1, 2])?, self.ints_at([3, 4])?];
        let receive_types = [self.int; 2];
        let mut got = [0; 4];
        // SAFETY: the types are the standard's. Each array has an item for each rank, and each type fits its buffer.
        unsafe {
            call!(self, "MPI_Alltoallw", sent.as_ptr() => *const c_int, &[1, 1] => *const [c_int; 2],
                &[0, 0] => *const [c_int; 2], send_types.as_ptr() => *const Handle, got.as_mut_ptr() => *mut c_int,
                &[2, 2] => *const [c_int; 2], &[0, 8] => *const [c_int; 2], receive_types.as_ptr() => *const Handle,
                self.world => Handle);
        }
        expect("MPI_Alltoallw from types at an offset", &got, &[1, 2, 11, 12].map(|value| value + 2 * rank))
    }

    fn split_by_host(&self) -> Result<Handle> {
        let mut host = Handle::default();
        // SAFETY: the types are the standard's.
        unsafe {
            call!(self, "MPI_Comm_split_type", self.world => Handle, self.shared_type => c_int, 0 => c_int,
                self.no_info => Handle, &mut host => *mut Handle);
        }
        Ok(host)
    }

    fn sees_both(&self, host: Handle) -> Result<()> {
        let (_, size) = self.rank_and_size(host)?;
        ensure!(size == RANKS, "MPI_Comm_split_type gives {size} of the {RANKS} ranks on this host");
        Ok(())
    }

    /// Each rank stores into its own segment, and loads from the next one's.
    fn shared_window(&self, host: Handle) -> Result<()> {
        const LENGTH: isize = size_of::<c_int>() as isize;
        let (rank, size) = self.rank_and_size(host)?;
        let next = (rank + 1) % size;
        let mut window = Handle::default();
        let mut own = null_mut::<c_int>();
        let mut theirs = null_mut::<c_int>();
        // SAFETY: the types are the standard's. Each segment holds an int until the window is freed, and the fences
        // separate the store from the load.
        let got = unsafe {
            call!(self, "MPI_Win_allocate_shared", LENGTH => isize, 1 => c_int, self.no_info => Handle, host => Handle,
                &mut own => *mut *mut c_int, &mut window => *mut Handle);
            call!(self, "MPI_Win_shared_query", window => Handle, next => c_int, &mut 0 => *mut isize,
                &mut 0 => *mut c_int, &mut theirs => *mut *mut c_int);
            ensure!(!own.is_null() && !theirs.is_null(), "MPI_Win_allocate_shared gives no shared memory");
            call!(self, "MPI_Win_fence", 0 => c_int, window => Handle);
            own.write_volatile(rank + 1);
            call!(self, "MPI_Win_fence", 0 => c_int, window => Handle);
            let got = theirs.read_volatile();
            call!(self, "MPI_Win_free", &mut window => *mut Handle);
            got
        };
        expect("a load from the window of MPI_Win_allocate_shared", &[got], &[next + 1])
    }
}

fn expect(call: &str, got: &[c_int], right: &[c_int]) -> Result<()> {
    ensure!(got == right, "{call} gives {got:?} instead of {right:?}");
    Ok(())
}
