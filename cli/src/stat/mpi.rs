//! Reads an MPI's envelope out of a libfabric tag. Each MPI packs it in its own way.

use std::ffi::{OsStr, OsString};
use std::fmt;

use rsfab::stat::{Operation, Wait};
use serde::Serialize;

use crate::process;

const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
/// A variable whose name ends in one of these moves the fields of the tag.
const LAYOUT_SETTINGS: [&str; 5] =
    ["mtl_ofi_tag_mode", "OFI_TAG_BITS", "OFI_RANK_BITS", "OFI_CONTEXT_ID_BITS", "OFI_ENABLE_DATA"];

/// How an MPI packs its envelope into a tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Layout {
    OpenMpi,
    /// MVAPICH has this layout too.
    Mpich,
    IntelMpi,
}

/// A run of bits in a tag.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    fn of(self, word: u64) -> u64 {
        word >> self.shift & ((1 << self.bits) - 1)
    }

    fn is_whole_or_absent_in(self, mask: u64) -> bool {
        [0, self.bits].contains(&self.of(mask).count_ones())
    }
}

struct Fields {
    tag: Field,
    context: Field,
    /// Where this is `None`, the sender's rank travels as the message's data.
    source: Option<Field>,
    protocol: Field,
}

/// What an operation means to the MPI that posted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Envelope {
    /// This is `None` for `MPI_ANY_TAG`.
    pub tag: Option<i32>,
    /// This is the MPI's own number for the communicator, which is 0 for `MPI_COMM_WORLD`.
    pub communicator: u64,
    /// This is the sender's rank in that communicator, if the operation holds it.
    pub source: Option<u64>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Purpose {
    PointToPoint,
    Collective,
    /// The MPI posted the receive for itself, such as for the acknowledgement of an `MPI_Ssend`.
    Protocol,
}

/// Returns a process's rank in `MPI_COMM_WORLD`, as its launcher set it in the environment.
pub(super) fn rank(pid: u32) -> Option<u32> {
    let environment = process::environment(pid);
    RANK_VARIABLES.iter().find_map(|name| environment.get(OsStr::new(name))?.to_str()?.parse().ok())
}

impl Layout {
    /// Returns the layout of the MPI that a process has loaded, unless its environment may have changed that layout.
    pub(super) fn of_process(pid: u32) -> Option<Self> {
        let is_moved = |name: &OsString| {
            LAYOUT_SETTINGS.iter().any(|setting| name.as_encoded_bytes().ends_with(setting.as_bytes()))
        };
        let layout =
            process::mapped_files(pid).iter().find_map(|file| Self::of_library(file.file_name()?.to_str()?));
        layout.filter(|_| !process::environment(pid).keys().any(is_moved))
    }

    fn of_library(file: &str) -> Option<Self> {
        match file.split_once(".so.")? {
            // Intel keeps the first version of MPICH's ABI.
            ("libmpi", "12" | "12.0" | "12.0.0") => Some(Self::IntelMpi),
            ("libmpi", version) if version.starts_with("40.") => Some(Self::OpenMpi),
            ("libmpi" | "libmpich", version) if version.starts_with("12.") || version == "0.0.0" => {
                Some(Self::Mpich)
            }
            _ => None,
        }
    }

    fn fields(self) -> Fields {
        let at = |shift, bits| Field { shift, bits };
        match self {
            Self::OpenMpi => {
                Fields { tag: at(0, 31), protocol: at(32, 2), context: at(34, 30), source: None }
            }
            Self::Mpich => Fields { tag: at(0, 31), context: at(31, 20), protocol: at(51, 13), source: None },
            Self::IntelMpi => {
                Fields { tag: at(0, 20), context: at(20, 20), source: Some(at(40, 20)), protocol: at(60, 4) }
            }
        }
    }

    /// Returns false if the operation shows that the fields lie elsewhere, as a file of settings can make them.
    pub(super) fn fits(self, operation: &Operation) -> bool {
        let Fields { tag, context, source, .. } = self.fields();
        context.of(operation.ignore) == 0
            && [Some(tag), source].iter().flatten().all(|field| field.is_whole_or_absent_in(operation.ignore))
    }

    pub(super) fn decode(self, operation: &Operation) -> Option<Envelope> {
        let fields = self.fields();
        let bits = operation.tag?;
        let ignore = operation.ignore;
        let context = fields.context.of(bits);
        let (tag, communicator, is_collective) = match self {
            Self::OpenMpi => (bits as i32, context, (bits as i32) < 0),
            // A context's low bits tell apart the uses of one communicator.
            Self::Mpich | Self::IntelMpi => (fields.tag.of(bits) as i32, context >> 4, context & 1 != 0),
        };
        let source = match fields.source {
            Some(field) => (field.of(ignore) == 0).then(|| field.of(bits)),
            // MPICH keeps flags above the rank.
            None => operation.data.map(|data| data & 0x3fff_ffff),
        };
        let purpose = match operation.waits_for {
            Wait::Message if fields.protocol.of(bits & !ignore) != 0 => Purpose::Protocol,
            _ if is_collective => Purpose::Collective,
            _ => Purpose::PointToPoint,
        };
        Some(Envelope { tag: (fields.tag.of(ignore) == 0).then_some(tag), communicator, source, purpose })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH or MVAPICH",
            Self::IntelMpi => "Intel MPI",
        })
    }
}

impl fmt::Display for Envelope {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.purpose, self.tag) {
            (Purpose::Collective, _) => write!(out, "a collective")?,
            (Purpose::Protocol, Some(tag)) => write!(out, "MPI's own reply to tag {tag}")?,
            (_, Some(tag)) => write!(out, "tag {tag}")?,
            (_, None) => write!(out, "MPI_ANY_TAG")?,
        }
        match (self.communicator, self.source) {
            (0, _) => write!(out, " in MPI_COMM_WORLD"),
            (number, Some(rank)) => write!(out, " in communicator {number}, from its rank {rank}"),
            (number, None) => write!(out, " in communicator {number}"),
        }
    }
}
