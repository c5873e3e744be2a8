//! Whatever the files hold, reading them ends in values or in an error. `rust/fuzz` does the same, guided by coverage.

#[path = "support/forgery.rs"]
mod forgery;
mod support;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rollstore_core::dataset::Description;
use rollstore_core::dataset::index::{Commit, IndexHeader};
use rollstore_core::dataset::name::Name;
use rollstore_core::layout::Codec;

#[test]
fn forged_datasets_are_read_or_refused() {
    forgery::CODECS.into_iter().for_each(forge);
}

fn forge(codec: Codec) {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), Xoshiro256PlusPlus::seed_from_u64(0));
    let original = forgery::Original::write(folder.path(), codec);
    assert!(original.forge_and_read(folder.path(), &[]));
    let mut outcomes = [0; 2];
    for _ in 0..3000 {
        let mut edits: Vec<u8> = (0..4 * rng.random_range(1..4)).map(|_| rng.random()).collect();
        edits[3] = [0, 1, 255, b'9', edits[3]][rng.random_range(0..5)];
        outcomes[usize::from(original.forge_and_read(folder.path(), &edits))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 300), "{outcomes:?}");
}

#[test]
fn any_changed_or_missing_byte_of_a_header_is_noticed() {
    let header = IndexHeader::blank(7, Name { series: 1, share: 2, attempt: 1 }, &[Commit::default().sealed()]);
    let sound = IndexHeader::parse(&header).unwrap();
    for at in 0..header.len() {
        assert!(IndexHeader::parse(&header[..at]).is_err());
        let mut changed = header.clone();
        changed[at] ^= 1 << (at % 8);
        if let Ok(parsed) = IndexHeader::parse(&changed) {
            assert_eq!(parsed, IndexHeader { blemished: true, ..sound.clone() });
        }
    }
}

#[test]
fn any_changed_or_missing_byte_of_a_description_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    support::create(folder.path(), Codec::Raw);
    let bytes = Description::read(folder.path()).unwrap().to_bytes();
    for at in 0..bytes.len() {
        assert!(Description::parse(&bytes[..at]).is_err());
        for bit in 0..8 {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << bit;
            assert!(Description::parse(&changed).is_err(), "byte {at}, bit {bit}");
        }
    }
}
