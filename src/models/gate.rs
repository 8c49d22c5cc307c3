//! No copy touches memory once its owner has closed the gate and seen it empty.

use std::sync::Arc;

use crate::sys::gate::Gate;
use crate::sys::sync::SharedBytes;

use super::{explore_reaching, spawn, spin_until};

const PASS: u64 = 7;

#[test]
pub(super) fn memory_is_reused_after_a_close() {
    explore_reaching("a copy", || {
        let shared = Arc::new((Gate::default(), SharedBytes::<64>::default()));
        let (gate, memory) = &*shared;
        gate.open(PASS);
        let peer = spawn(&shared, |(gate, memory)| {
            let has_copied = gate.enter(PASS) && memory.read(0, 64).is_some();
            gate.leave();
            has_copied
        });
        gate.close(PASS);
        spin_until(|| !gate.is_entered(PASS));
        memory.write(0, 64);
        peer.join().unwrap()
    });
}
