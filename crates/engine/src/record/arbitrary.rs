//! Seeded random data for property tests.

use fastrand::Rng;

/// The names of fields in [`json`]. They are few, so that they repeat and tests can ask for them.
pub const NAMES: [&str; 5] = ["a", "b", "é", "", "a name that is too long to be inline"];

/// A JSON document with odd spacing, escapes and numbers.
pub fn json(random: &mut Rng, levels: usize) -> String {
    const NUMBERS: [&str; 9] = [
        "0",
        "-0",
        "10.0",
        "-0.050",
        "1E+2",
        "2e-7",
        "0.99999999999999999",
        "-9223372036854775808",
        "18446744073709551616",
    ];
    const PIECES: [&str; 9] = ["a", "é", "😀", " ,:}", r"\n", r#"\""#, r"\\", r"\u0000", r"\ud83d\ude00"];
    let space = *random.choice(&["", "", " ", "\r\n\t"]).unwrap();
    let count = random.usize(..5);
    let value = match random.usize(if levels > 2 {
        6..9
    } else if levels > 0 {
        0..9
    } else {
        0..6
    }) {
        0 => (*random.choice(&["null", "true", "false"]).unwrap()).to_owned(),
        1 => (*random.choice(&NUMBERS).unwrap()).to_owned(),
        2 => (random.i64(..) >> random.u32(..64)).to_string(),
        3 => format!("{}.{}", random.i64(..) >> random.u32(..64), random.u64(..) >> random.u32(..64)),
        4 | 5 => format!("\"{}\"", String::from_iter((0..count * 3).map(|_| *random.choice(&PIECES).unwrap()))),
        6 => format!("[{space}{}]", Vec::from_iter((0..count).map(|_| json(random, levels - 1))).join(",")),
        _ => {
            let field = |_| {
                let name = random.choice(NAMES).unwrap();
                let name = if name == "a" && random.bool() { r"\u0061" } else { name };
                format!("{space}\"{name}\"{space}:{}", json(random, levels - 1))
            };
            format!("{{{}{space}}}", Vec::from_iter((0..count).map(field)).join(","))
        }
    };
    format!("{space}{value}{space}")
}

/// `bytes` cut short, or with one byte changed, added or removed.
pub fn damage(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut damaged = bytes.to_vec();
    let at = random.usize(..bytes.len());
    let byte = if random.bool() { random.u8(..) } else { *random.choice(b"\"\\{}[],:.-+e0").unwrap() };
    match random.u8(..4) {
        0 => damaged.truncate(at),
        1 => damaged[at] = byte,
        2 => damaged.insert(at, byte),
        _ => drop(damaged.remove(at)),
    }
    damaged
}
