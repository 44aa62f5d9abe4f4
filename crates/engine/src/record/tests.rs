use fastrand::Rng;

use super::*;
use crate::format::json;

fn parse(text: &str) -> Value {
    json::parse(text.as_bytes()).unwrap()
}

fn key(value: &Value) -> Option<String> {
    let mut out = Vec::new();
    value.write_key(&mut out).unwrap().then(|| String::from_utf8(out).unwrap())
}

/// Random JSON, beside one of each type that JSON lacks.
fn any_value(random: &mut Rng) -> Value {
    let inner = parse(&arbitrary::json(random, 3));
    let items = vec![
        Value::Double(f64::from_bits(random.u64(..))),
        Value::Decimal(rust_decimal::Decimal::new(random.i64(..), random.u32(..=28))),
        Value::Bytes(random.u64(..).to_le_bytes().into()),
        Value::Timestamp(Timestamp::from_nanos(random.i64(..).into()).unwrap()),
        Value::Duration(Duration { nanos: random.i64(..) }),
        Value::Optional(random.bool().then(|| inner.clone().into())),
        inner,
    ];
    Value::List(items.into())
}

#[test]
fn the_binary_form_gives_back_types_order_and_digits() {
    for seed in 0..500 {
        let value = any_value(&mut Rng::with_seed(seed));
        let mut bytes = Vec::new();
        binary::write(&value, &mut bytes);
        bytes.push(42);
        let mut rest = &bytes[..];
        assert_eq!(format!("{:?}", binary::read(&mut rest).unwrap()), format!("{value:?}"), "seed {seed}");
        assert_eq!(rest, [42], "seed {seed}");
    }
}

#[test]
fn the_binary_form_never_changes() {
    let mut bytes = Vec::new();
    binary::write(&parse(r#"{"a": [null, true, -2, 1.50, "é"]}"#), &mut bytes);
    assert_eq!(bytes, b"\x0c\x01\x01a\x0b\x05\x00\x02\x03\x03\x051.50\x00\x07\x02\xc3\xa9");
}

#[test]
fn a_damaged_binary_value_is_refused_or_is_a_value() {
    for seed in 0..2_000 {
        let random = &mut Rng::with_seed(seed);
        let mut bytes = Vec::new();
        binary::write(&any_value(random), &mut bytes);
        assert!(binary::read(&mut &bytes[..random.usize(..bytes.len())]).is_err(), "seed {seed}");
        if let Ok(value) = binary::read(&mut &arbitrary::damage(random, &bytes)[..]) {
            assert!(!value.to_string().is_empty(), "seed {seed}");
        }
    }
    assert!(binary::read(&mut &[11, 1].repeat(100_000)[..]).is_err());
    assert!(binary::read(&mut &[200][..]).unwrap_err().to_string().contains("newer version"));
}

#[test]
fn a_number_keeps_its_digits_and_computes_as_the_nearest_double() {
    for seed in 0..2_000 {
        let random = &mut Rng::with_seed(seed);
        let zeros = "0".repeat(random.usize(..3));
        let text = format!("{}.{zeros}{}", random.i64(..) >> random.u32(..64), random.u64(..) >> random.u32(..64));
        assert_eq!(parse(&text).to_string(), text);
        assert_eq!(parse(&text).to_double(), text.parse().ok(), "{text}");
        if let Some(exact) = parse_decimal(&text) {
            assert_eq!(Value::Decimal(exact).to_double(), text.parse().ok(), "{text}");
        }
    }
}

#[test]
fn equal_numbers_are_one_key() {
    for seven in [parse("7"), parse("7.0"), parse("0.7e1"), parse("\"7\""), Value::Double(7.0)] {
        assert_eq!(key(&seven).unwrap(), "7");
    }
    for exact in ["228930314431312345", "0.99999999999999999", "18446744073709551617", r#"{"b":"x","a":[1]}"#] {
        assert_eq!(key(&parse(exact)).unwrap(), exact);
    }
    assert_eq!(key(&Value::Null), None);
}

#[test]
fn a_large_map_finds_its_fields_and_keeps_the_last_of_a_name() {
    let map: Map = (0..100).map(|n| (format!("f{}", n % 40).into(), Value::Int(n))).collect();
    assert_eq!((map.fields().len(), map.fields()[39].0.as_str()), (40, "f39"));
    assert_eq!([map.get("f0"), map.get("f39"), map.get("f40")], [Some(&Value::Int(80)), Some(&Value::Int(79)), None]);
}

#[test]
fn timestamps_and_durations_read_what_they_write() {
    for seed in 0..500 {
        let random = &mut Rng::with_seed(seed);
        let nanos = i128::from(random.i64(-62_135_596_800..253_402_300_800)) * 1_000_000_000;
        let time = Timestamp::from_nanos(nanos + random.i128(0..1_000) * 1_000_i128.pow(random.u32(..3))).unwrap();
        assert_eq!(Timestamp::parse(&time.to_string()), Ok(time));
        let span = Duration { nanos: random.i64(..) };
        assert_eq!(Duration::parse(&span.to_string()), Ok(span));
    }
}

#[test]
fn event_time_is_text_or_a_number_of_some_unit() {
    let time = |text, unit| parse(text).to_event_time(unit).map_err(|error| error.to_string());
    for text in
        [r#""1970-01-01T00:00:01.5Z""#, r#""1970-01-01 00:00:01.500""#, r#""1970-01-01T01:00:01.5+01:00""#, "1500"]
    {
        assert_eq!(time(text, None), Ok(1_500));
    }
    assert_eq!(time("1.001", Some(TimeUnit::Seconds)), Ok(1_001));
    assert_eq!(time("-1", Some(TimeUnit::Nanos)), Ok(-1));
    assert_eq!(time("1740824100", Some(TimeUnit::Millis)), Ok(1_740_824_100));
    for (text, unit) in [("1740824100", "`s`"), ("1740824100000000", "`us`"), ("1740824100000000000", "`ns`")] {
        assert!(time(text, None).is_err_and(|message| message.contains("time_unit") && message.contains(unit)));
    }
    assert!(time("null", None).is_err() && time("1e300", Some(TimeUnit::Seconds)).is_err());
}

#[test]
fn a_patch_reaches_inside_objects_and_nothing_else() {
    let value = parse(r#"{"a": {"x": 1, "y": 2}, "n": 1}"#);
    let (base, mut patch) = (Body::Owned(&value), Patch::default());
    let path = |text| Path::parse(text).unwrap();
    patch.set(&base, &path("b.c"), Value::Int(3)).unwrap();
    patch.set(&base, &path("a.x"), Value::Null).unwrap();
    patch.remove(&base, &path("a.y")).unwrap();
    patch.remove(&base, &path("n.absent")).unwrap();
    assert_eq!(patch.over(&base).to_value().unwrap().to_string(), r#"{"a":{"x":null},"n":1,"b":{"c":3}}"#);
    assert!(patch.set(&base, &path("n.x"), Value::Null).unwrap_err().to_string().contains("`n.x`"));
}

#[test]
fn names_of_any_length_differ_if_one_byte_does() {
    for length in 0..40 {
        let name = vec![b'a'; length];
        assert!(same_name(&name, &name.clone()) && !same_name(&name, &vec![b'a'; length + 1]));
        for at in 0..length {
            let mut other = name.clone();
            other[at] = b'b';
            assert!(!same_name(&name, &other), "at {at} of {length}");
        }
    }
}
