//! The program, as a user runs it.

use std::fs;
use std::process::{Command, Output};

use serde_json::json;
use tempfile::TempDir;

use crate::random_model::{folder, folder_with};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fmha-generate");
const REQUEST: [&str; 3] = ["w5 w80 w13 w199 w42", "--tokens", "6"];

fn run(folder: &TempDir, args: &[&str]) -> Output {
    Command::new(PROGRAM).arg("--folder").arg(folder.path()).args(args).output().unwrap()
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(output: Output, reason: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(message.contains(reason), "{message}");
    assert!(output.stdout.is_empty());
}

#[test]
fn generates_the_text_of_plain_attention() {
    let folder = folder();
    let request = [&REQUEST[..], &["--emulator"]].concat();
    let text = printed(run(&folder, &request));
    assert_eq!(text.split_whitespace().count(), 6);

    let report = printed(run(&folder, &[&request[..], &["--compare"]].concat()));
    assert!(report.starts_with(&text), "{text}{report}");
    assert!(report.contains("6 of 6 new tokens are the same; within the bound"), "{report}");
}

#[test]
fn stops_at_the_end_of_text() {
    let text = printed(run(&folder(), &REQUEST));
    let first = text.split_whitespace().next().unwrap();
    let id: u32 = first[1..].parse().unwrap();
    for eos in [json!(id), json!([id + 1, id])] {
        let folder = folder_with(json!({ "eos_token_id": eos }));
        assert_eq!(printed(run(&folder, &REQUEST)).trim(), first);
    }
}

#[test]
fn reads_rope_theta_from_either_place() {
    let text = |changes| printed(run(&folder_with(changes), &REQUEST));
    let at_the_top = text(json!({ "rope_theta": 2 }));
    assert_eq!(text(json!({ "rope_parameters": { "rope_theta": 2 } })), at_the_top);
    assert_ne!(text(json!({})), at_the_top);
}

#[test]
fn refuses_other_models_by_name() {
    for (changes, reason) in [
        (json!({ "model_type": "qwen2" }), "model_type is \"qwen2\""),
        (json!({ "hidden_act": "gelu" }), "hidden_act is \"gelu\""),
        (json!({ "attention_bias": true }), "attention_bias is true"),
        (json!({ "sliding_window": 64 }), "sliding_window is 64"),
        (json!({ "rope_scaling": { "factor": 8 } }), "rope_scaling is {\"factor\":8}"),
        (json!({ "rope_parameters": { "rope_type": "yarn" } }), "rope_type is \"yarn\""),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads is 0"),
        (json!({ "num_key_value_heads": 0 }), "num_key_value_heads is 0"),
        (json!({ "num_hidden_layers": 4 }), "the weights lack model.layers.3."),
        (
            json!({ "head_dim": 32 }),
            "q_proj.weight is [576, 96], but config.json implies [288, 96]",
        ),
    ] {
        assert_refused(run(&folder_with(changes), &REQUEST), reason);
    }
}

#[test]
fn refuses_what_the_model_cannot_take() {
    let folder = folder();
    assert_refused(run(&folder, &[""]), "the prompt has no tokens");
    assert_refused(run(&folder, &["w1", "--tokens", "1024"]), "max_position_embeddings (1024)");
    assert_refused(run(&folder, &["w1", "--chat"]), "no <|im_start|>");
}

#[test]
fn names_a_damaged_file() {
    for file in ["config.json", "tokenizer.json", "model-1.safetensors"] {
        let folder = folder();
        fs::write(folder.path().join(file), "damaged").unwrap();
        assert_refused(run(&folder, &REQUEST), file);
    }
}

#[test]
fn says_how_to_get_the_hub_client() {
    let empty = TempDir::new().unwrap();
    let output = Command::new(PROGRAM).arg("hello").env("PATH", empty.path()).output().unwrap();
    assert_refused(output, "pip install huggingface_hub");
}
