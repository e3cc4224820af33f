// Counts the Collatz steps from n down to 1, and finds the highest number on the way.
//
//   pir-run examples/collatz.pir --input n=27
pir.program version 1 (%n: tensor<i64>) {
  %start = pir.gt %n, 1
  %last, %steps, %highest = pir.while %start (%x = %n, %count = 0, %top = %n) {
    %parity = pir.rem %x, 2
    %even = pir.eq %parity, 0
    %next = pir.if %even {
      %half = pir.div %x, 2
      pir.yield %half
    } else {
      %triple = pir.mul %x, 3
      %more = pir.add %triple, 1
      pir.yield %more
    }
    %counted = pir.add %count, 1
    %higher = pir.max %top, %next
    %again = pir.gt %next, 1
    pir.yield %again, %next, %counted, %higher
  }
  pir.return %steps as "steps", %highest as "highest"
}
