//! On a lossless fabric nothing should be resent, however many send to a receiver that is away.

use rsfab_sim::incast::Incast;

fn assert_nothing_is_resent(incast: Incast) {
    let totals = incast.run().unwrap();
    assert_eq!(totals.resent, 0, "{incast:?}: {totals:?}");
}

#[test]
fn one_sender_of_tiny_messages() {
    assert_nothing_is_resent(Incast { senders: 1, messages: 5000, message_len: 8, mtu: 4096, slots: 1024 });
}

#[test]
fn first_windows() {
    assert_nothing_is_resent(Incast {
        senders: 100,
        messages: 16,
        message_len: 8000,
        mtu: 4096,
        slots: 1024,
    });
    assert_nothing_is_resent(Incast {
        senders: 100,
        messages: 16,
        message_len: 8000,
        mtu: 1024,
        slots: 4096,
    });
}

#[test]
fn more_senders_than_half_the_slots() {
    assert_nothing_is_resent(Incast { senders: 160, messages: 4, message_len: 8, mtu: 4096, slots: 256 });
}
