//! Damages a dataset and makes its checksums right again, so that the checks behind them are reached.

use std::fs;
use std::path::Path;

use rollstore_core::Result;
use rollstore_core::codec::video::{LIBRARY, Library, on_its_way};
use rollstore_core::dataset::index::{COMMIT_BYTES, COMMIT_OFFSETS, Commit, RECORD_BYTES, header_size};
use rollstore_core::dataset::{Claim, Writer};
use rollstore_core::layout::{Codec, Jpeg, Video, VideoCodec};

use crate::support;

const FILES: [&str; 4] = ["dataset.json", "0000-0000-00.index", "0000-0000-00.rows", "0000-0000-00.heap"];

pub const CODECS: [Codec; 3] = [
    Codec::Lz4,
    Codec::Jpeg(Jpeg { quality: Some(100), bgr: false, given: None }),
    Codec::Video(Video { codec: VideoCodec::Av1, crf: None, keyframe_interval: None }),
];

/// Video whose group is the first byte of each of its pictures, which are all of one value.
struct Uncompressed;

impl Library for Uncompressed {
    fn decode(
        &self,
        group: &[u8],
        frames: &[u32],
        shape: [usize; 3],
        take: &mut (dyn FnMut(u32, &[u8]) + Send),
    ) -> Result<()> {
        for (frame, &value) in frames.iter().filter_map(|&frame| Some((frame, group.get(frame as usize)?))) {
            take(frame, &vec![value; shape.iter().product()]);
        }
        Ok(())
    }

    fn encode(&self, _video: Video, pictures: &[u8], shape: [usize; 3]) -> Result<Vec<Vec<u8>>> {
        let group: Vec<u8> = pictures.iter().step_by(shape.iter().product()).copied().collect();
        let frame = |number: usize| {
            let mut bytes = Vec::new();
            on_its_way(&group, number as u32, false, &mut bytes);
            bytes
        };
        Ok((0..group.len()).map(frame).collect())
    }
}

pub struct Original([Vec<u8>; 4]);

impl Original {
    /// Writes a compressed dataset with episodes in several extents and a trim.
    pub fn write(folder: &Path, codec: Codec) -> Original {
        LIBRARY.get_or_init(|| &Uncompressed);
        support::create(folder, codec);
        let mut intake = support::intake(Writer::open(folder, Claim::NewSeries, 1, 0).unwrap());
        for number in 0..9 {
            support::add(&mut intake, number).unwrap();
            if number % 4 == 0 {
                intake.sink.flush().unwrap();
            }
        }
        intake.sink.trim(2, 3, 2).unwrap();
        drop(intake);
        assert_eq!(support::intact_steps(folder), 8);
        Original(FILES.map(|file| fs::read(folder.join(file)).unwrap()))
    }

    /// Takes each four bytes of `edits` as a file, a place in it and a new byte. Returns whether it could still be read.
    pub fn forge_and_read(&self, folder: &Path, edits: &[u8]) -> bool {
        let mut files = self.0.clone();
        for &[file, low, high, byte] in edits.as_chunks().0 {
            let (bytes, place) = (&mut files[usize::from(file) % 4], usize::from(u16::from_le_bytes([low, high])));
            let at = match file % 8 {
                1 => COMMIT_OFFSETS[0] + place % COMMIT_BYTES,
                5 => header_size(0) + place % (bytes.len() - header_size(0)),
                _ => place % bytes.len(),
            };
            bytes[at] = byte;
        }
        let [description, index, ..] = &mut files;
        let body = self.0[0].windows(10).position(|window| window == br#""dataset":"#).unwrap() + 10;
        let crc = format!("{:08x}", crc32fast::hash(&description[body..description.len() - 1]));
        description[body - 20..body - 12].copy_from_slice(crc.as_bytes());
        let mut commit: Commit = bytemuck::pod_read_unaligned(&index[COMMIT_OFFSETS[0]..][..COMMIT_BYTES]);
        let records = &index[header_size(0)..];
        commit.records_crc =
            crc32fast::hash(&records[..records.len().min((commit.records as usize).saturating_mul(RECORD_BYTES))]);
        COMMIT_OFFSETS
            .iter()
            .for_each(|&at| index[at..][..COMMIT_BYTES].copy_from_slice(bytemuck::bytes_of(&commit.sealed())));
        FILES.iter().zip(&files).for_each(|(file, bytes)| support::rewrite(&folder.join(file), bytes));
        support::read_all(folder).inspect(|(snapshot, _)| drop(snapshot.verify(None, |_| true))).is_ok()
    }
}
