//! CUDA-aware Open MPI 5 under each recipe.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rsfab_tests::mpi::{Layout, Mpi, Recipe, Traffic, judged};
use rsfab_tests::{Job, compile_c, cuda, repo, trial};

const MPI: Mpi = Mpi::Open5;
const LAYOUTS: [(&str, Layout); 2] = [
    ("one_host", Layout::OneHost { ranks: 2 }),
    ("two_hosts", Layout::TwoHosts { ranks_on_each: 1, loss_percent: 0 }),
];
const RECIPES: [(&str, Recipe); 3] =
    [("default", Recipe::Default), ("libfabric", Recipe::Libfabric), ("all_traffic", Recipe::AllTraffic)];
/// As in `mpi/device_buffers.c`.
const LONGEST: u64 = 4 << 20;

fn program(recipe: Recipe, layout: Layout) -> Result<Job> {
    let program = compile_c("device-buffers", MPI.compiler()?, &repo().join("tests/cuda/mpi"), &[])?;
    let mut libraries = OsString::from("LD_LIBRARY_PATH=");
    libraries.push(cuda::driver_path()?);
    // conda-forge's Open MPI leaves CUDA off unless it is told. Its UCX sees no allocation unless libcudart is installed.
    let job = MPI.launcher_by(recipe, layout)?.env("OMPI_MCA_opal_cuda_support", "true");
    cuda::with_driver(job.args(["env", "UCX_MEMTYPE_CACHE=n"]).arg(libraries).arg(program))
}

fn device_buffers(recipe: Recipe, layout: Layout) -> Result<()> {
    judged(program(recipe, layout)?.run()?, |job| {
        ensure!(job.stdout.matches("window in device memory").count() == 2, "a rank has not finished");
        ensure!(job.stderr.contains("memory=cuda"), "rsfab was given no device memory");
        Traffic::on_paths(job, layout, layout.paths())?.expect_total(LONGEST)
    })
}

/// On one host a long message must go by UCX's own `cuda_ipc`. Between hosts UCX stages it, and rsfab sees host memory.
fn ucx_keeps_device_memory_to_itself(layout: Layout) -> Result<()> {
    judged(program(Recipe::Default, layout)?.arg("--no-windows").run()?, |job| {
        ensure!(job.stdout.matches("has exchanged messages").count() == 2, "a rank has not finished");
        ensure!(!job.stderr.contains("memory=cuda"), "rsfab was given device memory");
        let has_carried_all = Traffic::of(job, layout)?.expect_total(LONGEST).is_ok();
        ensure!(
            has_carried_all == matches!(layout, Layout::TwoHosts { .. }),
            "the long message took the wrong lane"
        );
        Ok(())
    })
}

pub(crate) fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (place, layout) in LAYOUTS {
        for (name, recipe) in RECIPES {
            trials.push(trial(format!("openmpi5::{name}::{place}"), move || device_buffers(recipe, layout)));
        }
        trials.push(trial(format!("openmpi5::ucx_keeps_device_memory_to_itself::{place}"), move || {
            ucx_keeps_device_memory_to_itself(layout)
        }));
    }
    trials
}
