//! The corners of the language and its functions. The manual has the plain cases.

use super::check;

#[test]
fn literals_are_read_as_cel_spells_them() {
    check(
        "null",
        r#"
        [0x1F, -0x1F, 1u, .5, 1e3, -9223372036854775808] // [31,-31,1,0.5,1000.0,-9223372036854775808]
        ['\x41\X41\101\u0041\U00000041', '\xff', '\377'] // ["AAAAA","ÿ","ÿ"]
        '\a\b\f\n\r\t\v\\\?\`' == '\x07\x08\x0c\x0a\x0d\x09\x0b\x5c\x3f\x60' // true
        ['\"', "\"", '\'', "\'", '"', "'"] // ["\"","\"","'","'","\"","'"]
        ['''\"''', """\"""", '''\'''', """\'""", '''a'b"c''', """a'b"c"""] // ["\"","\"","'","'","a'b\"c","a'b\"c"]
        [r'\n', R"\n", r'''\n'"''', r'\\', r'\"', r"\'", r'a\'] // ["\\n","\\n","\\n'\"","\\\\","\\\"","\\'","a\\"]
        ['', "", '''''', """""", r'', r''''''] // ["","","","","",""]
        [string(b'ÿ'), size(b'\xff\377\n'), string(b'''a'''), string(br'\n'), string(b"\"\'")] // ["ÿ",3,"a","\\n","\"'"]
        [!!true, !!!true, --1, ---1, -(-1), - 1] // [true,false,1,-1,1,-1]
        [[1, 2,], {'a': 1,}] // [[1,2],{"a":1}]
        {'as': 1, 'if': 2, 'a-b': 3}.`a-b` + {'as': 1}.as + {'if': 2}.if // 6
        '\ud800' // refused: escape
        9223372036854775808 // refused: 64 bits
        "#,
    );
}

#[test]
fn numbers_keep_their_digits_until_they_are_computed() {
    check(
        r#"{"big": 228930314431312345, "ten": 10.0, "near": 0.99999999999999999, "wide": 18446744073709551616, "e": 1E+2}"#,
        r#"
        [value.big, value.ten, value.near, value.e] // [228930314431312345,10.0,0.99999999999999999,1E+2]
        [coalesce(value.near, 1), greatest(value.ten, 1), abs(value.e)] // [0.99999999999999999,10.0,1E+2]
        [string(value.near), decimal(value.near) + 1] // ["0.99999999999999999",1.99999999999999999]
        [value.big == 228930314431312344, value.big > 228930314431312344, value.ten == 10] // [false,true,true]
        [floor(value.near), int(value.near), round(value.big), round(value.big, 2) - value.big] // [0,0,228930314431312345,0]
        [value.wide, value.wide > 9223372036854775807] // [18446744073709551616,true]
        value.wide + 1 // error: integer overflow
        decimal(value.wide) + 1 // 18446744073709551617
        [10, 20][value.ten / 10] // 20
        "#,
    );
}

#[test]
fn arithmetic_fails_rather_than_misleads() {
    check(
        "null",
        r#"
        1 / 0 // error: division by zero
        div(1, 0) // error: division by zero
        1.0 / 0.0 // error: JSON cannot hold
        div(-9223372036854775808, -1) // error: overflow
        abs(-9223372036854775808) // error: overflow
        round(1e30) // error: overflow
        sqrt(-1) // error: `sqrt`: there is no finite result for -1
        log(0) // error: no finite result
        decimal('0.1234567890123456') * decimal('0.1234567890123456') // error: decimal overflow
        [decimal('1.10') * 3, round(decimal('2.5'), 2), decimal(1) / 4, round(-0.001, 2)] // [3.30,2.50,0.25,0.0]
        [round(1e300, 2), round(1e-300, 2), round(1234.5, -1), round(1.0 / 3, 3)] // [1e+300,0.0,1230.0,0.333]
        [least(null, null), greatest('a', 'b'), least([])] // [null,"b",null]
        least(1, 'a') // error: cannot compare string with int
        "#,
    );
}

#[test]
fn text_is_counted_in_code_points() {
    check(
        "null",
        r#"
        ['añb'.split(''), 'añb'.split('', 2), ''.split(''), ''.split(',')] // [["a","ñ","b"],["a","ñb"],[],[""]]
        ['añ'.replace('', '-'), 'aa'.replace('a', 'b', 0), 'aa'.replace('a', 'b', -1)] // ["-a-ñ-","aa","bb"]
        ['ñañ'.lastIndexOf('ñ', 1), 'ñañ'.lastIndexOf('ñ', 3), 'ñ'.indexOf('', 1)] // [0,2,1]
        ['٣'.matches(r'\d'), 'é'.matches(r'[\w]'), 'é'.matches(r'\pL'), r'\d'.matches(r'\\d')] // [false,false,true,true]
        ['a+', 'b+', 'a+'].map(p, 'aa'.matches(p)) // [true,false,true]
        ['('].map(p, 'a'.matches(p)) // error: invalid pattern: unclosed group
        '%s'.format([{'b': [1.0, 'x'], 'a': null}]) // "{a: null, b: [1, x]}"
        '%x %b %.1f %.2e'.format([-255, -5, 228930314431312345, 0.00012]) // "-ff -101 228930314431312345.0 1.20e-04"
        ['a', 1].join() // error: item 1 is int
        "#,
    );
}

#[test]
fn lists_are_sorted_and_thinned_by_value() {
    check(
        "null",
        r#"
        [[2, 'b'], [1.5], [2, 'a'], [2]].sort() // [[1.5],[2],[2,"a"],[2,"b"]]
        [1.0, 0, 1].sort() // [0,1.0,1]
        range(50).map(n, n % 3 == 0 ? 'a' : n).sort() // error: cannot compare
        [{'a': 1, 'b': 2}, {'b': 2.0, 'a': 1}, [], {}, null, '', [[]]].distinct() // [{"a":1,"b":2},[],{},null,"",[[]]]
        [1].slice(0, 2) // error: out of range
        [1, 2].slice(2, 1) // error: out of range
        range(-1) // []
        ['a'].sum() // error: `sum`: cannot compute int + string
        "#,
    );
}

#[test]
fn times_cross_zones_and_reach_the_ends_of_their_range() {
    check(
        "null",
        r#"
        parse_time('2025-10-26 02:30', '%F %R', 'Europe/Paris') // "2025-10-26T00:30:00Z"
        parse_time('2025-03-30 02:30', '%F %R', 'Europe/Paris') // "2025-03-30T01:30:00Z"
        parse_time('01/Mar/2025:10:15:00 +0200', '%d/%b/%Y:%T %z', 'Asia/Tokyo') // "2025-03-01T08:15:00Z"
        [parse_time('60', '%s'), parse_time('9999-12-31', '%F')] // ["1970-01-01T00:01:00Z","9999-12-31T00:00:00Z"]
        parse_time('2025-03-01T10:15:00.25Z', '%Y-%m-%dT%H:%M:%S%.fZ') // "2025-03-01T10:15:00.250Z"
        parse_time('2025-03-01 10:15:00.123456', '%Y-%m-%d %H:%M:%S.%f') // "2025-03-01T10:15:00.123456Z"
        parse_time('2025-02-30', '%F') // error: cannot read "2025-02-30"
        format_time(timestamp('9999-12-31T23:59:59Z'), '%F %T') // "9999-12-31 23:59:59"
        timestamp('9999-12-31T23:59:59Z').getHours('America/New_York') // 18
        [from_millis(-1), to_millis(timestamp('1969-12-31T23:59:59.9995Z'))] // ["1969-12-31T23:59:59.999Z",-1]
        ['Asia/Tokyo', '-01:00'].map(zone, timestamp(0).getHours(zone)) // [9,23]
        format_time('2025-03-01', '%F') // error: such as timestamp(x) makes
        "#,
    );
}
