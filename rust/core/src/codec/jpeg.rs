//! Pictures as JPEG files.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use jpeg_encoder::{ColorType, SamplingFactor};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::layout::Jpeg;
use crate::{Error, Result};

const USUAL_QUALITY: u8 = 90;

/// Fills `value` from a whole file of this height, width and number of channels. The error says what is wrong with it.
pub fn decode(jpeg: Jpeg, bytes: &[u8], shape: [usize; 3], value: &mut [u8]) -> std::result::Result<(), String> {
    let [height, width, channels] = shape;
    let options = DecoderOptions::default()
        .jpeg_set_out_colorspace(if channels == 1 { ColorSpace::Luma } else { ColorSpace::RGB })
        .set_max_height(u16::MAX.into())
        .set_max_width(u16::MAX.into())
        .set_strict_mode(true);
    let mut decode = || {
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
        decoder.decode_headers().map_err(|error| error.to_string())?;
        if (decoder.dimensions(), decoder.output_buffer_size()) != (Some((width, height)), Some(value.len())) {
            let (got_width, got_height) = decoder.dimensions().unwrap_or_default();
            return Err(format!("expected {height}×{width} pixels, got {got_height}×{got_width}"));
        }
        decoder.decode_into(value).map_err(|error| error.to_string())
    };
    // The bytes come from a file, and the decoder is not ours.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut decode)).unwrap_or(Err("it is malformed".into()))?;
    if jpeg.bgr && channels == 3 {
        value.as_chunks_mut::<3>().0.iter_mut().for_each(|pixel| pixel.swap(0, 2));
    }
    Ok(())
}

/// A file of the stored `shape`, from a picture of the size that `jpeg` says is given.
pub fn encode(jpeg: Jpeg, value: &[u8], shape: [usize; 3]) -> Result<Vec<u8>> {
    let ([height, width, channels], mut file) = (shape, Vec::new());
    let resized = jpeg.given.map(|given| match channels {
        1 => resize::<U8>(value, given, shape),
        _ => resize::<U8x3>(value, given, shape),
    });
    let colours = match (channels, jpeg.bgr) {
        (1, _) => ColorType::Luma,
        (_, true) => ColorType::Bgr,
        _ => ColorType::Rgb,
    };
    let mut encoder = jpeg_encoder::Encoder::new(&mut file, jpeg.quality.unwrap_or(USUAL_QUALITY));
    encoder.set_sampling_factor(SamplingFactor::R_4_2_0); // As libjpeg has it, and as most video is.
    let pixels = resized.transpose()?;
    encoder.encode(pixels.as_deref().unwrap_or(value), width as u16, height as u16, colours).map_err(invalid)?;
    Ok(file)
}

/// Bilinear with antialiasing, as torchvision's `Resize`.
fn resize<P: PixelTrait>(value: &[u8], given: [u16; 2], [height, width, channels]: [usize; 3]) -> Result<Vec<u8>> {
    let mut resized = vec![0; height * width * channels];
    let source = TypedImageRef::<P>::from_buffer(given[1].into(), given[0].into(), value).map_err(invalid)?;
    let mut target = TypedImage::<P>::from_buffer(width as u32, height as u32, &mut resized).map_err(invalid)?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(invalid)?;
    Ok(resized)
}

fn invalid(error: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("a picture cannot be encoded: {error}"))
}
