//! The decoder and the engine, on random, cut-off and mutated datagrams.

use proptest::collection::vec;
use proptest::prelude::*;
use rsfab::simulation::packet::{self, Header, Kind, Packet, Position};

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_packet_decodes_to_what_was_sent(from: u64, to: u64, position: u64, checked: bool, body: Vec<u8>) {
        let mut header = Header::new(Kind::Data, from, to);
        header.position = Position::of(position);
        let bytes = [Packet::new(header, &body, checked).head(), &body].concat();
        let decoded = packet::decode(&bytes).unwrap();
        prop_assert_eq!((decoded.kind, decoded.checked, decoded.body), (Kind::Data, checked, &body[..]));
        prop_assert_eq!((decoded.header.from.get(), packet::addressee(&bytes)), (from, Some(to)));
        prop_assert_eq!(decoded.header.position.near(position.wrapping_add(1 << 40)), position);
        for len in 0..if checked { bytes.len() } else { packet::HEADER_LEN } {
            prop_assert!(packet::decode(&bytes[..len]).is_err());
        }
    }

    #[test]
    fn damaged_datagrams_are_dropped_and_counted(script in vec(any::<u8>(), 0..1500)) {
        rsfab_sim::mangle::run(&script);
    }
}
