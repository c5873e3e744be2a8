//! Every file image that losing power during a write could leave, and a disk that fails.

mod support;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use rollstore_core::Error;
use rollstore_core::dataset::committer::{Disk, Files};
use rollstore_core::dataset::{Claim, Writer};
use rollstore_core::layout::Codec;

const NO_SPACE: i32 = if cfg!(windows) { 112 } else { 28 };

#[derive(Clone)]
enum Event {
    Write {
        file: usize,
        offset: usize,
        bytes: Vec<u8>,
    },
    Sync {
        file: usize,
    },
    /// The writer was told that this many steps are durable.
    Promise(usize),
}

struct Recorder(Arc<Mutex<Vec<Event>>>);

impl Disk for Recorder {
    fn write(&mut self, file: usize, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().push(Event::Write { file, offset: offset as usize, bytes: bytes.into() });
        Ok(())
    }

    fn sync(&mut self, file: usize) -> io::Result<()> {
        self.0.lock().unwrap().push(Event::Sync { file });
        Ok(())
    }
}

/// What can become of a write that was not synced. A sector is written whole or not at all.
#[derive(Clone, Copy)]
enum Fate {
    Lost,
    Kept,
    /// The file grew, but only every other sector arrived, starting with the even or the odd ones.
    Holes(usize),
}

const FATES: [Fate; 4] = [Fate::Lost, Fate::Kept, Fate::Holes(0), Fate::Holes(1)];

fn apply(image: &mut Vec<u8>, offset: usize, bytes: &[u8], fate: Fate) {
    if !matches!(fate, Fate::Lost) {
        image.resize(image.len().max(offset + bytes.len()), 0);
        for (at, &byte) in (offset..).zip(bytes) {
            if !matches!(fate, Fate::Holes(parity) if at / 512 % 2 == parity) {
                image[at] = byte;
            }
        }
    }
}

/// All images that the files could have if the power went after `events`.
fn images(initial: &[Vec<u8>], events: &[Event]) -> Vec<Vec<Vec<u8>>> {
    let mut images = vec![initial.to_vec()];
    for (index, event) in events.iter().enumerate() {
        let Event::Write { file, offset, bytes } = event else { continue };
        let synced = events[index..].iter().any(|later| matches!(later, Event::Sync { file: same } if same == file));
        let fates = if synced { &[Fate::Kept][..] } else { &FATES };
        let outcome = |(mut image, &fate): (Vec<Vec<u8>>, _)| {
            apply(&mut image[*file], *offset, bytes, fate);
            image
        };
        images = images.iter().flat_map(|image| fates.iter().map(|fate| (image.clone(), fate))).map(outcome).collect();
    }
    images
}

#[test]
fn every_image_opens_with_all_that_was_promised() {
    let folder = tempfile::tempdir().unwrap();
    support::create(folder.path(), Codec::Raw);
    let log = Arc::new(Mutex::new(Vec::new()));
    let writer = Writer::open_on(folder.path(), Claim::NewSeries, 1, 0, |_| Box::new(Recorder(log.clone()))).unwrap();
    let mut paths: Vec<PathBuf> = writer.name().parts(folder.path(), writer.layout());
    paths.push(writer.name().index(folder.path()));
    let initial: Vec<Vec<u8>> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    let mut intake = support::intake(writer);
    for number in 0..25 {
        support::add(&mut intake, number).unwrap();
        // At an episode's end, within one, and within the same one again.
        if [2, 15, 16, 24].contains(&number) {
            intake.sink.flush().unwrap();
            log.lock().unwrap().push(Event::Promise(usize::from(number) + 1));
        }
    }
    drop(intake);

    let (events, mut promised, mut tried) = (log.lock().unwrap().clone(), 0, HashSet::new());
    for end in 0..=events.len() {
        if let Some(Event::Promise(steps)) = events[..end].last() {
            promised = *steps;
        }
        for image in
            images(&initial, &events[..end]).into_iter().filter(|image| tried.insert((promised, image.clone())))
        {
            paths.iter().zip(&image).for_each(|(path, bytes)| support::rewrite(path, bytes));
            let steps = support::intact_steps(folder.path());
            assert!(steps >= promised, "after event {end}, {steps} steps are left of the {promised} promised");
        }
    }
    assert_eq!(promised, 25);
    assert!(tried.len() > 500, "only {} images were tried", tried.len());
}

/// Real files, on a disk that fails for good at some call.
struct Failing(Files, usize);

impl Failing {
    fn spend(&mut self) -> io::Result<()> {
        self.1 = self.1.checked_sub(1).ok_or(io::Error::from_raw_os_error(NO_SPACE))?;
        Ok(())
    }
}

impl Disk for Failing {
    fn write(&mut self, file: usize, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.spend().and_then(|()| self.0.write(file, offset, bytes))
    }

    fn sync(&mut self, file: usize) -> io::Result<()> {
        self.spend().and_then(|()| self.0.sync(file))
    }
}

#[test]
fn a_failure_at_any_call_is_reported_and_keeps_what_was_committed() {
    for calls in 0..24 {
        let folder = tempfile::tempdir().unwrap();
        support::create(folder.path(), Codec::Lz4);
        let writer = Writer::open_on(folder.path(), Claim::NewSeries, 1, 0, |files| Box::new(Failing(files, calls)));
        let mut intake = support::intake(writer.unwrap());
        let flushed = (0..10)
            .take_while(|&number| support::add(&mut intake, number).is_ok() && intake.sink.flush().is_ok())
            .count();
        let refused = support::add(&mut intake, 99);
        assert!(matches!(refused, Err(Error::Io { source, .. }) if source.raw_os_error() == Some(NO_SPACE)));
        drop(intake);
        assert!((flushed..=flushed + 1).contains(&support::intact_steps(folder.path())));
    }
}
