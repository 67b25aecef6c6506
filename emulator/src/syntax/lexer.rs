//! Splits PTX into words and punctuation.

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

pub fn tokenize(source: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let mut line = 1u32;
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        let through =
            |end: &str, from| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
        let (length, kept) = match first {
            '/' if rest.starts_with("//") => (through("\n", 2), false),
            '/' if rest.starts_with("/*") => (through("*/", 2), false),
            '"' => (through("\"", 1), true),
            _ => (word_length(rest).max(first.len_utf8()), !first.is_whitespace()),
        };
        let (text, after) = rest.split_at(length);
        if kept {
            tokens.push(Token { text, line });
        } else {
            line = line.saturating_add(text.bytes().filter(|&byte| byte == b'\n').count() as u32);
        }
        rest = after;
    }
    tokens
}

/// A word takes in the `::` of `shared::cta`, but not the `:` after a label.
fn word_length(text: &str) -> usize {
    let mut length = 0;
    loop {
        match text.as_bytes()[length..] {
            [b':', b':', ..] => length += 2,
            [b'_' | b'$' | b'%' | b'.', ..] => length += 1,
            [byte, ..] if byte.is_ascii_alphanumeric() => length += 1,
            _ => return length,
        }
    }
}

/// The bits of a literal, without its sign.
pub fn number(text: &str) -> Option<u64> {
    let text = text.strip_suffix('U').unwrap_or(text);
    match text.as_bytes() {
        [b'0', b'x' | b'X' | b'f' | b'F', ..] => u64::from_str_radix(&text[2..], 16).ok(),
        [b'0', b'b' | b'B', ..] => u64::from_str_radix(&text[2..], 2).ok(),
        _ if text.contains('.') => text.parse().ok().map(|value: f32| value.to_bits().into()),
        [b'0', ..] => u64::from_str_radix(text, 8).ok(),
        _ => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_keep_their_lines_and_lose_comments() {
        let tokens = tokenize("WAIT: // one\n/* two\n */ ld.shared::cta.b32 %r1");
        let found: Vec<_> = tokens.iter().map(|token| (token.text, token.line)).collect();
        assert_eq!(found, [("WAIT", 1), (":", 1), ("ld.shared::cta.b32", 3), ("%r1", 3)]);
    }

    #[test]
    fn literals_come_in_every_base() {
        let found = ["0", "17", "017", "0x1FU", "0b11", "0f3F800000", "1.0"].map(number);
        assert_eq!(found, [0, 17, 15, 31, 3, 0x3f80_0000, 0x3f80_0000].map(Some));
    }
}
