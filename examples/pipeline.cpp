// c++ pipeline.cpp $(profctl locate cflags libs) -o pipeline && profctl run -- ./pipeline
#include <chrono>
#include <thread>

#include <profd.h>

static void work(int milliseconds) {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

int main() {
    for (int batch = 0; batch < 4; batch++) {
        profd_step();
        {
            profd::scope load("load", {"data", nullptr, 0x2AA198, nullptr});
            profd_set_int(load.range(), "batch", batch);
            work(5);
        }
        profd::scope forward("forward");
        for (int block = 0; block < 2; block++) {
            profd::op outer("block");
            profd::op inner("conv");
            work(2);
        }
        profd_counter("loss", 1.0 / (batch + 1), nullptr);
    }
    profd_mark("done", nullptr);
}
