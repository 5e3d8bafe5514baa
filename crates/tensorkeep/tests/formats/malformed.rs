//! One test for each way in which a header can be wrong.

use crate::support::{legacy, npy, patched, refused, safetensors, torch, view, zip};

const CENTRAL: &[u8] = b"PK\x01\x02";
const END: &[u8] = b"PK\x05\x06";

fn entry(name: &str, dtype: &str, shape: &str, from: u64, to: u64) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{from},{to}]}}"#)
}

fn one(dtype: &str, shape: &str, from: u64, to: u64, data: usize) -> Vec<u8> {
    safetensors(&format!("{{{}}}", entry("a", dtype, shape, from, to)), data)
}

fn two(name: &str, from: u64) -> Vec<u8> {
    safetensors(&format!("{{{},{}}}", entry("a", "U8", "[4]", 0, 4), entry(name, "U8", "[4]", from, from + 4)), 8)
}

fn array() -> Vec<u8> {
    npy("'|u1'", "(4,)", b"wxyz")
}

fn npz(is_deflated: bool) -> Vec<u8> {
    zip(&[("a.npy", &array())], is_deflated)
}

fn four() -> Vec<u8> {
    view(4, 0, &[4], &[1])
}

refused! {
    empty_file: b"" => Damaged, "empty";
    git_lfs_pointer: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n" => Damaged, "Git LFS";
    html_page: b"\n<!DOCTYPE html><html></html>" => Damaged, "HTML";
    only_zeros: [0; 600] => Damaged, "zeros";
    json_with_a_brace_where_safetensors_has_one: br#"{"abcd":{"e":1,"f":2}}"# => Unsupported, "not a torch.save";
    plain_pickle: b"\x80\x04]K\x01aK\x01aK\x01aK\x01aK\x01a." => Unsupported, "plain pickle";
    torchscript: zip(&[("m/data.pkl", b"N."), ("m/constants.pkl", b").")], false) => Unsupported, "TorchScript";
    truncated_zip_of_something_else: zip(&[("config.json", b"{}")], false)[..50] => Unsupported, "zip archive";

    safetensors_header_longer_than_file: patched(two("b", 4), b"\0\0\0\0\0\0\0{", 5, &[1]) => Damaged, "the header ends";
    safetensors_header_over_limit: safetensors(&("{}".to_owned() + &" ".repeat(100_000_000)), 0) => Unsupported, "limit";
    safetensors_header_not_json: safetensors(r#"{"a":"#, 0) => Damaged, "malformed";
    safetensors_negative_length: one("U8", "[-4]", 0, 4, 4) => Damaged, "malformed";
    safetensors_repeated_name: two("a", 4) => Damaged, "twice";
    safetensors_overlap: two("b", 2) => Damaged, "overlaps";
    safetensors_gap: one("U8", "[2]", 2, 4, 4) => Damaged, "gap";
    safetensors_reversed_offsets: one("U8", "[4]", 4, 0, 4) => Damaged, "ends before";
    safetensors_truncated_data: one("U8", "[4]", 0, 4, 3) => Damaged, "truncated";
    safetensors_trailing_data: one("U8", "[4]", 0, 4, 5) => Damaged, "after its last";
    safetensors_wrong_size: one("F32", "[4]", 0, 4, 4) => Damaged, "do not fit";
    safetensors_overflowing_shape: one("U8", "[4294967296,4294967296]", 0, 0, 0) => Damaged, "more elements";
    safetensors_too_many_dimensions: one("U8", &format!("{:?}", [1; 65]), 0, 1, 1) => Unsupported, "dimensions";
    safetensors_unknown_dtype: one("F128", "[1]", 0, 16, 16) => Unsupported, "F128";

    npy_truncated_header: array()[..30] => Damaged, "truncated";
    npy_truncated_data: npy("'<f4'", "(4,)", &[0; 15]) => Damaged, "truncated";
    npy_trailing_data: npy("'<f4'", "(4,)", &[0; 17]) => Unsupported, "after its array";
    npy_unknown_version: patched(array(), b"NUMPY", 5, &[4]) => Unsupported, "version 4.0";
    npy_header_over_limit: [&b"\x93NUMPY\x02\0\0\0\x20\0"[..], &vec![b' '; 2 << 20]].concat() => Unsupported, "limit";
    npy_code_in_header: npy("print('x')", "()", b"") => Damaged, "malformed";
    npy_deep_nesting: npy(&"[".repeat(30_000), "()", b"") => Damaged, "nests";
    npy_negative_length: npy("'<f4'", "(-1,)", b"") => Damaged, "malformed";
    npy_overflowing_shape: npy("'<f4'", "(4294967296, 4294967296)", b"") => Damaged, "more elements";
    npy_unknown_dtype: npy("'<q7'", "()", b"") => Unsupported, "<q7";

    zip_truncated: npz(false)[..90] => Damaged, "truncated";
    zip_directory_outside_file: patched(npz(false), END, 18, &[1]) => Damaged, "zip directory ends";
    zip_directory_malformed: patched(npz(false), CENTRAL, 3, &[9]) => Damaged, "malformed";
    zip_wrong_count: patched(npz(false), END, 10, &[2]) => Damaged, "claims 2 entries";
    zip_names_disagree: patched(npz(false), b"a.npy", 0, b"b") => Damaged, "does not match";
    zip_repeated_name: zip(&[("a.npy", &array()), ("a.npy", &array())], false) => Damaged, "two entries";
    zip_entry_overlaps_next: patched(npz(false), CENTRAL, 21, &[1]) => Damaged, "overlaps";
    zip_sizes_disagree: patched(npz(false), CENTRAL, 25, &[1]) => Damaged, "and stores";
    zip_impossible_ratio: patched(npz(true), CENTRAL, 27, &[0x7f]) => Damaged, "decompression ratio";
    zip_stream_shorter_than_claimed: patched(npz(true), CENTRAL, 25, &[1]) => Damaged, "fewer bytes";
    zip_encrypted: patched(npz(false), CENTRAL, 8, &[1]) => Unsupported, "encrypted";
    zip_unknown_method: patched(npz(false), CENTRAL, 10, &[14]) => Unsupported, "method 14";
    zip_changed_data: patched(npz(false), b"wxyz", 0, b"W") => Damaged, "CRC";
    zip_changed_array_header: patched(npz(false), b"|u1", 1, b"i") => Damaged, "CRC";

    torch_changed_pickle: patched(torch(&four(), 4), b"I00", 2, b"1") => Damaged, "CRC";
    torch_pickle_bomb: zip(&[("a/data.pkl", &vec![b'('; 24 << 20])], true) => Unsupported, "decompression ratio";
    torch_unknown_byte_order: zip(&[("a/data.pkl", b"N."), ("a/byteorder", b"pdp")], false) => Damaged, "byte order";
    torch_missing_storage: zip(&[("a/data.pkl", &[&four()[..], b"."].concat())], false) => Damaged, "missing";
    torch_storage_of_wrong_size: torch(&four(), 3) => Damaged, "should have 8 bytes";
    torch_offset_outside_storage: torch(&view(4, 1, &[4], &[1]), 4) => Damaged, "reaches byte 10";
    torch_stride_outside_storage: torch(&view(4, 0, &[3], &[1 << 62]), 4) => Damaged, "reaches";
    torch_too_few_strides: torch(&view(4, 0, &[2, 2], &[1]), 4) => Damaged, "one stride";
    torch_expanded_beyond_limit: torch(&view(4, 0, &[1 << 40], &[0]), 4) => Unsupported, "expanded";

    legacy_truncated_pickle: legacy(&four(), 4)[..60] => Damaged, "truncated";
    legacy_truncated_storage: legacy(&four(), 3) => Damaged, "truncated";
    legacy_counts_disagree: legacy(&four(), 5) => Damaged, "has 5 elements";
    legacy_undescribed_storage: legacy(b"N", 4) => Damaged, "does not describe";
    legacy_unknown_version: patched(legacy(&four(), 4), b"M\xe9", 1, &[0xea]) => Unsupported, "version";
}
