// RUN: pir-opt %s -p untangle,spread-loops --split-input-file | FileCheck %s

// Each trip writes an element of its own, so the loop becomes a function of a range.
// CHECK: pir.function "lanes"
// CHECK: pir.spread {{.*}} {callee = "lanes", axes = [0], {{.*}} repeatable = true
pir.program version 1 (%x: tensor<100xf64>) {
  %end, %y = pir.while true (%k = 0, %out = %x) {
    %i = pir.lane %k
    %item = pir.index %x, %i
    %new = pir.exp %item
    %written = pir.scatter %out, %new, %i
    %next = pir.add %k, 1
    %more = pir.lt %next, 100
    pir.yield %more, %next, %written
  }
  pir.return %y
}

// -----

// Here a trip reads what the one before it wrote. The loop only loses its mark.
// CHECK-LABEL: (%running:
// CHECK-NOT: pir.spread
// CHECK-NOT: pir.lane
pir.program version 1 (%running: tensor<100xf64>) {
  %end, %y = pir.while true (%k = 1, %out = %running) {
    %i = pir.lane %k
    %before = pir.sub %i, 1
    %item = pir.index %out, %before
    %written = pir.scatter %out, %item, %i
    %next = pir.add %k, 1
    %more = pir.lt %next, 100
    pir.yield %more, %next, %written
  }
  pir.return %y
}
