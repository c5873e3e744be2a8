//! The description's and the index header's parsers on any bytes.
#![no_main]

use rollstore_core::dataset::Description;
use rollstore_core::dataset::index::{IndexHeader, header_size};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(header) = IndexHeader::parse(bytes) {
        assert!(header_size(header.name.attempt) <= bytes.len() && header.commit.is_sound());
    }
    // With its checksum made right, so that the parser behind it is reached.
    let start = format!(r#"{{"format":"rollstore","version":1,"crc32":"{:08x}","dataset":"#, crc32fast::hash(bytes));
    for file in [bytes, &[start.as_bytes(), bytes, b"}"].concat()] {
        if let Ok(description) = Description::parse(file) {
            assert_eq!(Description::parse(&description.to_bytes()).unwrap().layout, description.layout);
        }
    }
});
