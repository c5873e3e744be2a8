//! A small dataset with every kind of field, whose values follow from their step's number.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use rollstore_core::Result;
use rollstore_core::block::{Block, Values};
use rollstore_core::dataset::{Dataset, Description, Snapshot, Writer};
use rollstore_core::dtype::Dtype;
use rollstore_core::intake::{Autoreset, Intake};
use rollstore_core::layout::{Codec, Field, Layout, Medium, Place, Role};
use rollstore_core::sample::{self, Anchor, Batch, Reads, Value};
use rollstore_core::source::Source;
use rollstore_core::view::View;

const IMAGE: usize = 1024;

pub fn create(folder: &Path, codec: Codec) {
    let mut text = Field::new("text", Role::Step, Dtype::Uint8, &[64]);
    text.variable = true;
    let mut obs = Field::new("obs", Role::Obs, Dtype::Uint8, &[32, IMAGE / 32]);
    obs.place = if codec == Codec::Raw { Place::Nowhere } else { Place::Heap { offset: 0, codec } };
    let fields = vec![
        obs,
        Field::new("reward", Role::Step, Dtype::Float64, &[]),
        Field::new("terminated", Role::Step, Dtype::Bool, &[]),
        Field::new("truncated", Role::Step, Dtype::Bool, &[]),
        text,
    ];
    let layout = Layout::arrange(fields, Medium::Files { compress: false }).unwrap();
    Description::new(7, layout, "{}".into()).unwrap().write(folder, false).unwrap();
}

/// As `fs::write`, without emptying the file first, which makes some file systems wait for the disk.
pub fn rewrite(path: &Path, bytes: &[u8]) {
    let mut file = std::fs::OpenOptions::new().write(true).open(path).unwrap();
    file.write_all(bytes).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
}

pub fn intake(writer: Writer) -> Intake<Writer> {
    let layout = writer.layout().clone();
    Intake::new(writer, layout, 1)
}

/// Step `number` goes from an image of that value to the next, pays it, and ends an episode if it is 2 modulo 3.
pub fn add(intake: &mut Intake<Writer>, number: u8) -> Result<()> {
    let (obs, next_obs, reward) = ([number; IMAGE], [number + 1; IMAGE], f64::from(number).to_le_bytes());
    let (terminated, text) = ([u8::from(number % 3 == 2)], number.to_string());
    let column = |data| Values { data, ends: &[] };
    let text = Values { data: text.as_bytes(), ends: &[text.len()] };
    let after = [column(&next_obs), column(&reward), column(&terminated), column(&[0]), text];
    intake.add(&Block::of_transitions(&[0], &[column(&obs)], &after), Autoreset::Disabled)
}

/// Opens the dataset and reads every field of every step.
pub fn read_all(folder: &Path) -> Result<(Arc<Snapshot>, Batch)> {
    let snapshot = Arc::new(Snapshot::open(folder)?);
    let dataset = Arc::new(Dataset::new(snapshot.clone())?);
    assert_eq!(dataset.episodes().map(|episode| episode.length).sum::<u64>(), snapshot.steps());
    let fields = dataset.layout().fields.iter().enumerate();
    let columns: Vec<_> = fields
        .map(|(field, of)| sample::Column::new(Value::Field { field, reads: Reads::one(Anchor::Step, 1) }, of.dtype))
        .collect();
    let steps = snapshot.steps() as usize;
    Ok((snapshot, sample::read(&Source::Dataset(dataset), &columns, steps, |index| index as u64)?))
}

/// Checks that the dataset is the first steps that `add` wrote, undamaged, and returns how many.
pub fn intact_steps(folder: &Path) -> usize {
    let (snapshot, batch) = read_all(folder).unwrap();
    snapshot.verify(None, |_| true).unwrap();
    let numbers = 0..batch.windows as u8;
    assert!(batch.column(0).iter().copied().eq(numbers.clone().flat_map(|number| [number + 1; IMAGE])));
    assert!(batch.column(1).iter().copied().eq(numbers.clone().flat_map(|number| f64::from(number).to_le_bytes())));
    assert_eq!(batch.heap, numbers.map(|number| number.to_string()).collect::<String>().as_bytes());
    batch.windows
}
