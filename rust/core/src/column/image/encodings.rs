//! The encodings of columns whose values are image files.

/// Each name, and whether its format's own reader turns an image as the EXIF data says.
const ENCODINGS: [(&str, bool); 5] =
    [("jpeg", false), ("png", false), ("image", true), ("rgb", false), ("rgb_tensor", true)];

pub fn is_image_encoding(encoding: &str) -> bool {
    find(encoding).is_some()
}

pub(super) fn follows_exif(encoding: &str) -> bool {
    find(encoding) == Some(true)
}

/// A name may have details after a colon, as in `image:RGB`.
fn find(encoding: &str) -> Option<bool> {
    let name = encoding.split(':').next()?;
    ENCODINGS.iter().find(|(known, _)| *known == name).map(|&(_, follows_exif)| follows_exif)
}
