// RUN: pir-opt %s -p dce --split-input-file | FileCheck %s

// CHECK-LABEL: (%ops:
// CHECK-NEXT: %used = pir.neg %ops
// CHECK-NEXT: pir.return %used
pir.program version 1 (%ops: tensor<4xf32>, %i: tensor<i64>) {
  %w = pir.weight [1.0, 2.0, 3.0, 4.0] {key = "w"} : tensor<4xf32>
  %a = pir.add %ops, %w
  %may_fail = pir.index %a, %i
  %used = pir.neg %ops
  pir.return %used
}

// -----

// CHECK-LABEL: (%if_results:
// CHECK-NEXT: %kept = pir.if %c {
// CHECK-NEXT:   pir.yield %if_results
// CHECK-NEXT: } else {
// CHECK-NEXT:   %b = pir.neg %if_results
// CHECK-NEXT:   pir.yield %b
// CHECK-NEXT: } : tensor<4xf32>
// CHECK-NEXT: pir.return %kept
pir.program version 1 (%if_results: tensor<4xf32>, %c: tensor<i1>) {
  %outer = pir.sin %if_results
  %dead, %kept = pir.if %c {
    %a = pir.exp %outer
    pir.yield %a, %if_results
  } else {
    %b = pir.neg %if_results
    pir.yield %b, %b
  }
  pir.return %kept
}

// -----

// Two loop values that feed only each other go. The counter stays for the condition, and %step for the result.
// CHECK-LABEL: (%loop_values:
// CHECK:      %count, %last_step, %r = pir.while {{%[0-9]+}} (%i = {{.*}}, %step = {{.*}}, %x = %loop_values : tensor<4xf32>) {
// CHECK-NOT:    pir.exp
// CHECK:        pir.yield %again, %j, %x, %y
pir.program version 1 (%loop_values: tensor<4xf32>) {
  %count, %p, %q, %last_step, %r = pir.while true (%i = 0, %a = %loop_values, %b = %loop_values, %step = %loop_values, %x = %loop_values) {
    %j = pir.add %i, 1
    %again = pir.lt %j, 10
    %e = pir.exp %b
    %y = pir.add %x, %step
    pir.yield %again, %j, %e, %a, %x, %y
  }
  pir.return %r
}

// -----

// CHECK-LABEL: (%whole_loop:
// CHECK-NEXT: pir.return %whole_loop
pir.program version 1 (%whole_loop: tensor<4xf32>, %c: tensor<i1>) {
  %r = pir.while %c (%x = %whole_loop) {
    %y = pir.exp %x
    pir.yield %c, %y
  }
  pir.return %whole_loop
}
