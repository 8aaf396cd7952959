//! The parts of a tensor's key.

/// Each way to cut `key` into a prefix, which is empty or ends in a dot, and the rest. The shortest prefix is first.
pub(crate) fn splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    // The maximum number of key components that a model's prefix may have.
    const MAX_PREFIX_PARTS: usize = 8;
    let ends = key.bytes().enumerate().filter(|&(_, byte)| byte == b'.').map(|(dot, _)| dot + 1);
    [0].into_iter().chain(ends.take(MAX_PREFIX_PARTS)).map(|end| key.split_at(end))
}

/// Splits a key at its first numbered part: `blocks.`, 3 and `.mlp.weight`.
pub(crate) fn split_block(key: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for part in key.split('.') {
        if let (Ok(number), true) = (part.parse::<u32>(), part.starts_with(|c: char| c.is_ascii_digit())) {
            return Some((&key[..start], number as usize, &key[start + part.len()..]));
        }
        start += part.len() + 1;
    }
    None
}
