"""The target features that are passed to LLVM."""

from dataclasses import replace

import llvmlite.binding as llvm

from spotweld.codegen import machine
from spotweld.codegen.machine import Machine, format_features, get_host_machine

WIDE_DIVISION = """
define <2 x i64> @divide(<2 x i64> %a, <2 x i64> %b) {
  %quotient = sdiv <2 x i64> %a, %b
  ret <2 x i64> %quotient
}
"""


def compile_for_arm(host_features, features, monkeypatch):
    arm = Machine("aarch64-unknown-linux-gnu", "neoverse-n2", frozenset(features))
    monkeypatch.setattr(
        machine, "get_host_machine", lambda: replace(get_host_machine(), cpu=arm.cpu)
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    generator = llvm.Target.from_triple(arm.triple).create_target_machine(
        arm.cpu, format_features(arm, host_features)
    )
    return generator.emit_assembly(llvm.parse_assembly(WIDE_DIVISION))


def test_a_feature_that_the_host_lacks_is_not_implied_by_another(monkeypatch):
    for has_sve in (True, False):
        host_features = {"neon": True, "sve": has_sve, "sve2": True}
        features = [name for name, is_present in host_features.items() if is_present]
        assert ("ptrue" in compile_for_arm(host_features, features, monkeypatch)) == has_sve


def test_an_implied_feature_that_is_not_listed_stays_enabled(monkeypatch):
    assert "v0.d" in compile_for_arm({"neon": True, "fp-armv8": True}, ["neon"], monkeypatch)
