//! The reader of data files. An input's first byte picks the options.

use std::io::{self, Read};

use anabranch::input::{InputError, ReadOptions, Reader};
use anabranch::{InputRecord, OutputRecord};

const NAMES: [&str; 8] = ["a.json", "a.jsonl", "a.csv", "a.tsv", "a.txt", "a", "records", "a.csv.gz"];
/// A few packed bytes can stand for millions.
const MAX_RECORDS: usize = 200;

/// Gives a few bytes at a time, as a slow pipe does.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(3);
        self.0.read(&mut buffer[..length])
    }
}

fn read(choice: u8, source: impl Read + Send) -> Result<Vec<InputRecord>, InputError> {
    let (name, mut options) = (NAMES[usize::from(choice) % NAMES.len()], ReadOptions::default());
    options.records = name == "records";
    options.skip_lines = (choice & 8 != 0).into();
    options.delimiter = (choice & 16 != 0).then_some(b';');
    options.columns = (choice & 32 != 0).then(|| vec!["id".into(), "city".into()]);
    options.encoding = (choice & 64 != 0).then(|| "shift_jis".parse().expect("a known encoding"));
    Reader::new(name, source, &options)?.take(MAX_RECORDS).collect()
}

pub fn check(input: &[u8]) {
    let Some((&choice, file)) = input.split_first() else { return };
    let Ok(records) = read(choice, file) else { return };
    assert_eq!(read(choice, Trickle(file)).expect("it was read in one piece"), records);
    for mut record in records.into_iter().take(3) {
        let (mut printed, mut line) = (OutputRecord::default(), Vec::new());
        (printed.key, printed.value) = (record.key.clone(), record.value.clone());
        (printed.time, printed.headers) = (*record.time.get_or_insert(0), record.headers.clone());
        printed.write_json(&mut line);
        assert_eq!(read(6, &line[..]).expect("what was printed can be read"), [record]);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let table = "\u{feff}# Cities\r\n\r\nid;city;since\r\n7; \"Lyon;\"\"\n\";2025-06-01\r\n8;Nice;1,5\r\n";
    let utf16: Vec<_> = table.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let seeds: [&[&[u8]]; 9] = [
        &[b"\0[\n  {\"a\": [1, 2.5e3, \"\\u00e9\\\"\"]},\n  null\n]\n"],
        &[b"\x01{\"a\": 1}\r\n\n[true]\n\"text\" 7\n"],
        &[b"\x02", table.as_bytes()],
        &[b"\x02", &utf16],
        &[b"\x03\tid\tcity\n0\t7\tLyon\n"],
        &[b"\x04one\n\ntwo\r"],
        &[
            b"\x06",
            br#"{"time":1,"key":"AP8=","key_encoding":"base64","value":[1],"value_exact":"[\n1]","headers":{"h":"1"}}"#,
        ],
        &[
            b"\x06",
            br#"{"value":"a","value_encoding":"text","headers":[{"name":"h","value":"AP8=","encoding":"base64"}]}"#,
        ],
        &[b"\x22", b"7,Lyon\n8,Nice\n"],
    ];
    seeds.map(|parts| parts.concat()).into()
}
