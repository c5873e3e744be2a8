//! The description's and the index header's parsers on any bytes.
#![no_main]

use rollstore_core::dataset::Description;
use rollstore_core::dataset::index::{IndexHeader, header_size};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(header) = IndexHeader::parse(bytes) {
        assert!(header_size(header.name.attempt) <= bytes.len() && header.commit.is_sound());
    }
    // With its checksum made right, so that the parser behind it is reached.
    let crc = crc32fast::hash(bytes);
    let start = |version| format!(r#"{{"format":"rollstore","version":{version},"crc32":"{crc:08x}","dataset":"#);
    let [first, second] = [1, 2].map(|version| [start(version).as_bytes(), bytes, b"}"].concat());
    for file in [bytes, &first, &second] {
        if let Ok(description) = Description::parse(file) {
            assert_eq!(Description::parse(&description.to_bytes()).unwrap().layout, description.layout);
        }
    }
});
