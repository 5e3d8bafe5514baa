//! Pickles that no installed library writes: broken ones, bombs, and Python 2's.

use tensorkeep::Value;

use crate::support::{open, refused, torch};

fn tree(instructions: &[u8]) -> Value {
    open(&torch(instructions, 0)).unwrap().state().tree.clone()
}

refused! {
    empty_stack: torch(b"R", 0) => Damaged, "empty stack";
    value_from_before_a_mark: torch(b"N(\x85", 0) => Damaged, "empty stack";
    values_left_over: torch(b"NN", 0) => Damaged, "left over";
    missing_mark: torch(b"t", 0) => Damaged, "mark";
    missing_memo: torch(b"h\x01", 0) => Damaged, "never stored";
    key_without_value: torch(b"}(Nu", 0) => Damaged, "cannot hold";
    repeated_key: torch(b"}(U\x01aNU\x01aNu", 0) => Damaged, "twice";
    unknown_instruction: torch(b"\xff", 0) => Damaged, "0xff";
    unknown_protocol: torch(b"\x80\x06N", 0) => Unsupported, "protocol 6";
    string_longer_than_file: torch(b"\x8d\xff\xff\xff\xff\xff\xff\xff\xff", 0) => Damaged, "truncated";
    endless_name: torch(&[b'c'; 5000], 0) => Unsupported, "class's name";
    deep_nesting: torch(&[&b"N"[..], &[0x85; 100_000]].concat(), 0) => Unsupported, "nesting";
    deep_nesting_of_objects: torch(&[&b"cm\nC\n".repeat(300)[..], b"N", &b"\x85R".repeat(300)].concat(), 0) => Unsupported, "nesting";
    deep_chain_of_subclasses: torch(&[&b"ctorch._utils\n_rebuild_from_type\nq\0"[..], &b"(h\0h\0".repeat(50_000), b")", &b"Nt".repeat(50_000), b"R"].concat(), 0) => Unsupported, "nesting";
    doubling_tuples: torch(&[&b"N"[..], &b"2\x86".repeat(100)].concat(), 0) => Unsupported, "repeat";
    repeated_long_string: torch(&[&b"(B\0\0\x10\0"[..], &vec![0; 1 << 20], &[b'2'; 9999], b"t"].concat(), 0) => Unsupported, "repeat";
}

#[test]
fn a_list_that_holds_itself_gets_a_placeholder() {
    let Value::List(items) = tree(b"]q\0(K\x07h\0e") else { panic!("no list") };
    let [Value::Int(7), Value::Tagged(cycle)] = &items[..] else { panic!("{items:?}") };
    assert_eq!((cycle.tag.as_str(), &cycle.attrs["class"]), ("unknown", &Value::Str("cycle".into())));
}

#[test]
fn python_2_ordered_dicts_strings_and_longs() {
    let tree = tree(b"ccollections\nOrderedDict\n](](U\x01aU\x01\xffe](U\x01bL-18446744073709551616L\nee\x85R");
    assert_eq!(tree.to_string(), r"ordered_dict({'a': b'\xff', 'b': int('-0x10000000000000000')})");
}
